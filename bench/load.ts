import assert from 'node:assert/strict'
import { execFile } from 'node:child_process'
import { promisify } from 'node:util'

// The load comes from wrk and curl, as a client in JavaScript on the same cores would mostly measure itself.

const SECONDS = 2
const IN_MS = { us: 0.001, ms: 1, s: 1000 }

const output = async (program: string, args: string[]) => (await promisify(execFile)(program, args)).stdout
const flagsFor = (headers: Record<string, string>) =>
  Object.entries(headers).flatMap(([name, value]) => (value ? ['-H', `${name}: ${value}`] : []))

/** Requests a second, and times in milliseconds. Every answer must be a success of at least `bytes`. */
export async function wrk(url: string, headers: Record<string, string>, connections: number, bytes: number) {
  const flags = ['-t1', `-c${connections}`, `-d${SECONDS}s`, '--timeout=30s', '--latency', ...flagsFor(headers)]
  const report = await output('wrk', [...flags, url])
  assert.doesNotMatch(report, /Non-2xx|Socket errors/)
  const [, requests, read, unit] = /(\d+) requests in .*, ([\d.]+)(\w)B? read/.exec(report)
  assert.ok(Number(read) * 1024 ** 'BKMG'.indexOf(unit) >= Number(requests) * bytes, report)
  const percentile = (share: number) => {
    const [, value, unit] = new RegExp(`^ +${share}% +([\\d.]+)(\\w+)`, 'm').exec(report)
    return Number(value) * IN_MS[unit]
  }
  return {
    count: Number(requests),
    rate: Number(/Requests\/sec: +([\d.]+)/.exec(report)[1]),
    median: percentile(50),
    p99: percentile(99),
  }
}

/** One transfer, whose answer is dropped. */
export async function curl(url: string, headers: Record<string, string>, ...flags: string[]) {
  const quiet = ['--silent', '--show-error', '--fail', '--noproxy', '*', '-H', 'expect:', '-o', '/dev/null']
  const report = await output('curl', [
    ...quiet,
    '-w',
    '%{time_total} %{size_download}',
    ...flagsFor(headers),
    ...flags,
    url,
  ])
  const [seconds, received] = report.split(' ').map(Number)
  return { seconds, received }
}
