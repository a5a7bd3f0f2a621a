"""Runs the check that its argument names, against the server in the environment."""

import asyncio
import inspect
import sys

import e2b
import e2b_code_interpreter as interpreter


async def done(value):
    """Lets one check serve a sync client and an async one."""
    return await value if inspect.isawaitable(value) else value


async def raises(kind, call):
    try:
        await done(call())
    except kind as error:
        return error
    raise AssertionError(f"no {kind.__name__}")


async def check_sandbox(client):
    sandbox = await done(client.create(envs={"WHO": "python"}, metadata={"from": "python"}))
    assert (await done(sandbox.commands.run("echo $WHO"))).stdout == "python\n"
    assert (await raises(e2b.CommandExitException, lambda: sandbox.commands.run("exit 3"))).exit_code == 3
    await done(sandbox.files.write("folder/note", "é"))
    assert [entry.name for entry in await done(sandbox.files.list("folder"))] == ["note"]
    listed = await done(client.list(e2b.SandboxQuery(metadata={"from": "python"})).next_items())
    assert [info.sandbox_id for info in listed] == [sandbox.sandbox_id]
    await done(sandbox.pause())
    sandbox = await done(client.connect(sandbox.sandbox_id))
    assert await done(sandbox.files.read("folder/note")) == "é"
    assert await done(sandbox.kill())
    assert not await done(sandbox.is_running())


async def check_interpreter(client):
    sandbox = await done(client.create())
    lines = []
    execution = await done(sandbox.run_code("x = 41; print('hi'); x + 1", on_stdout=lines.append))
    assert (execution.text, "".join(map(str, lines))) == ("42", "hi\n")
    assert (await done(sandbox.run_code("1 / 0"))).error.name == "ZeroDivisionError"
    await raises(e2b.TimeoutException, lambda: sandbox.run_code("while True: pass", timeout=1))
    [figure] = (await done(sandbox.run_code("import matplotlib.pyplot as p; p.plot([x, 2]); p.show()"))).results
    assert figure.png and figure.chart.elements[0].points == [(0, 41), (1, 2)]

    sandbox = await done(client.connect(sandbox.sandbox_id))
    context = await done(sandbox.create_code_context(language="javascript"))
    assert context.id in [each.id for each in await done(sandbox.list_code_contexts())]
    await done(sandbox.restart_code_context(context))
    assert (await done(sandbox.run_code("process.env.A", context=context, envs={"A": "b"}))).text == "b"
    await done(sandbox.remove_code_context(context))
    await raises(e2b.NotFoundException, lambda: sandbox.run_code("1", context=context))
    await done(sandbox.kill())


check, client = {
    "sandbox_sync": (check_sandbox, e2b.Sandbox),
    "sandbox_async": (check_sandbox, e2b.AsyncSandbox),
    "interpreter_sync": (check_interpreter, interpreter.Sandbox),
    "interpreter_async": (check_interpreter, interpreter.AsyncSandbox),
}[sys.argv[1]]
asyncio.run(check(client))
print("passed")
