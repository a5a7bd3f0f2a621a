"""Starts an ipykernel that takes each call's variables, and news of a new history, from the request's metadata."""

import os
import random
import signal
import sys

import zmq
from berth_results import enrich
from ipykernel.kernelapp import IPKernelApp
from tornado.ioloop import IOLoop
from traitlets.config import Config


class App(IPKernelApp):
    def init_iopub(self, context):
        # ZeroMQ would drop output, and the message that ends a call, whenever the reader is briefly behind.
        context.setsockopt(zmq.SNDHWM, 0)
        super().init_iopub(context)


def reseed():
    random.seed()
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()


def follow_requests(kernel):
    replaced = {}

    def before(_):
        # Taken out, as a cell can run cells of its own.
        call = kernel.get_parent().get("metadata", {}).pop("berth", None)
        if call is None:
            return
        restore()
        if "adopt" in call:
            os.environ.update(call["adopt"])
            reseed()
        replaced.update({name: os.environ.get(name) for name in call["env"]})
        os.environ.update(call["env"])

    def restore():
        while replaced:
            name, value = replaced.popitem()
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    finish = kernel.post_handler_hook

    def after():
        finish()
        restore()

    kernel.shell.events.register("pre_run_cell", before)
    kernel.post_handler_hook = after


config = Config()
config.HistoryManager.enabled = False
config.InteractiveShell.colors = "nocolor"
# The pause lets output overtake a reply, and the server waits for "idle" instead, which follows the output.
config.Kernel._execute_sleep = 0.0

app = App.instance(config=config)
app.initialize()
follow_requests(app.kernel)
enrich(app.shell.display_formatter)
# With any handler of its own, the loop wakes for every signal. Otherwise a cell that awaits sleeps through SIGINT.
IOLoop.current().asyncio_loop.add_signal_handler(signal.SIGURG, lambda: None)
app.start()
