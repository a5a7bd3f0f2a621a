// Uploads a spreadsheet, analyses it with pandas, and saves a chart as revenue.png. With Berth's variables set:
//   bin/bun examples/spreadsheet.mjs
import { readFile, writeFile } from 'node:fs/promises'
import { Sandbox } from '@e2b/code-interpreter'

// A tenant's first create waits while the template is built.
const sandbox = await Sandbox.create({ requestTimeoutMs: 600_000 })

async function run(code) {
  const { results, error } = await sandbox.runCode(code)
  if (error) throw new Error(error.traceback || error.value)
  return results
}

try {
  await sandbox.files.write('sales.xlsx', new Blob([await readFile(new URL('sales.xlsx', import.meta.url))]))

  const [{ data }] = await run(`
import pandas as pd
sales = pd.read_excel('sales.xlsx')
sales['revenue'] = sales['units'] * sales['price']
sales.groupby('region', as_index=False)['revenue'].sum()`)
  console.table(data.region.map((region, row) => ({ region, revenue: data.revenue[row] })))

  // The next call still has `sales`.
  const [figure] = await run(`
monthly = sales.pivot_table('revenue', sales['date'].dt.strftime('%Y-%m'), 'region', 'sum')
monthly.plot.bar(title='Revenue by month');`)
  await writeFile('revenue.png', Buffer.from(figure.png, 'base64'))
  console.log('Saved revenue.png')
} finally {
  await sandbox.kill()
}
