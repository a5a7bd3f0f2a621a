import { expect, test } from 'bun:test'
import type { Rig } from './interpreter.isolated.ts'

export function results({ sandbox }: Rig) {
  const first = async (code: string) => {
    const { results, error } = await sandbox.runCode(code)
    expect(error).toBeUndefined()
    return results[0]
  }
  const chart = async (code: string) => (await first(`import matplotlib.pyplot as plt\n${code}\nplt.show()`)).chart

  test('the last expression is the main result, and calls are counted', async () => {
    const [one, two] = [await sandbox.runCode('1+1'), await sandbox.runCode('"it\'s"')]
    expect([one.text, two.text]).toEqual(['2', "it's"])
    expect(two.executionCount).toBe(one.executionCount + 1)
  })

  test('an error has its name, its value and a traceback without colours', async () => {
    const { error } = await sandbox.runCode('def divide(): return 1 / 0\ndivide()')
    expect(error).toMatchObject({ name: 'ZeroDivisionError', value: 'division by zero' })
    expect(error.traceback).toContain('def divide(): return 1 / 0')
    expect(error.traceback).not.toContain('\x1b')
  })

  test('what is displayed keeps its format and its order', async () => {
    const { results } = await sandbox.runCode(`from IPython.display import HTML, SVG, display
display(HTML('<b>hi</b>'), SVG('<svg xmlns="http://www.w3.org/2000/svg"/>'))
display({'text/x-own': 'mine'}, raw=True)
{'a': [1, None, float('nan')]}`)
    expect(results).toMatchObject([
      { html: '<b>hi</b>', isMainResult: false },
      { svg: expect.stringContaining('<svg') },
      { raw: { extra: { 'text/x-own': 'mine' } } },
      { json: { a: [1, null, null] }, isMainResult: true },
    ])
  })

  test('a DataFrame comes as a table and as data, with its dates and gaps', async () => {
    const result = await first(`import pandas as pd
pd.DataFrame({'n': [0.1 + 0.2, None], 'day': pd.to_datetime(['2024-01-02', None])})`)
    expect(result.html).toContain('<table')
    expect(result.data).toEqual({ n: [0.1 + 0.2, null], day: ['2024-01-02T00:00:00', null] })
  })

  test('a value that is circular or huge still has its text', async () => {
    for (const code of ['loop = []; loop.append(loop); loop', "pd.DataFrame({'n': range(300_000)})"])
      expect(await first(code)).toMatchObject({ text: expect.any(String), json: undefined, data: undefined })
  })

  test('a figure gives its data as a chart', async () => {
    expect(await chart("plt.plot([1, 2], [3, 4], label='up'); plt.title('T'); plt.xlabel('Time (s)')")).toMatchObject({
      ...{ type: 'line', title: 'T', x_label: 'Time (s)', x_unit: 's', x_scale: 'linear' },
      elements: [
        {
          label: 'up',
          points: [
            [1, 3],
            [2, 4],
          ],
        },
      ],
    })
    const { elements } = await chart(`_, (a, b, c) = plt.subplots(3)
a.barh(['x', 'y'], [5, 6], label='g'); b.pie([1, 3], labels=['p', 'q']); c.scatter(pd.to_datetime(['2024-01-02']), ['k'])`)
    expect(elements).toMatchObject([
      {
        type: 'bar',
        elements: [
          { label: 'x', group: 'g', value: 5 },
          { label: 'y', value: 6 },
        ],
      },
      {
        type: 'pie',
        elements: [
          { label: 'p', angle: 90 },
          { label: 'q', angle: 270 },
        ],
      },
      { type: 'scatter', x_scale: 'datetime', elements: [{ points: [['2024-01-02T00:00:00+00:00', 'k']] }] },
    ])
  })

  test('over a thousand flushed lines all arrive, in order', async () => {
    const { logs } = await sandbox.runCode('for n in range(1200): print(n, flush=True)')
    expect(logs.stdout.join('')).toBe(Array.from({ length: 1200 }, (_, n) => `${n}\n`).join(''))
  })

  test('an output over the limit is left out, and the kernel goes on', async () => {
    const { error, logs, text } = await sandbox.runCode("print('x' * 33 * 2**20, end='', flush=True); 'after'")
    expect([error?.name, logs.stdout, text]).toEqual(['OutputTooLarge', [], 'after'])
  })
}
