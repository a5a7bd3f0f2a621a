import { constants } from 'node:os'
import { z } from 'zod'
import { BerthError } from '../../../common/errors.ts'
import { limits } from '../../../common/limits.ts'
import type { Operation } from '../../../routing/operation.ts'
import { countGarbage, release } from '../../../wire/buffers.ts'
import { ProcessExit, ProcessInfo, ProcessStarted } from '../../../wire/guest-messages.ts'
import { Kind, readToEnd } from '../../../wire/stream.ts'
import { Variables, withoutNul } from '../requests.ts'
import {
  type Answer,
  type Method,
  messagesOf,
  serverStreaming,
  streaming,
  timeoutOf,
  unary,
  userOf,
} from './connect.ts'
import { checked, messageIn } from './exchange.ts'

// E2B's `process.Process` service, in the JSON form of its messages.

const Selector = z.union(
  [z.strictObject({ pid: z.coerce.number().pipe(z.uint32()) }), z.strictObject({ tag: z.string() })],
  'give a pid or a tag',
)
const Selected = z.object({ process: Selector })
const dimension = z.int().min(0).max(0xffff).default(0)
const Terminal = z.object({ size: z.object({ cols: dimension, rows: dimension }).default({ cols: 80, rows: 24 }) })

const Start = z.object({
  process: z.object({
    cmd: withoutNul.min(1),
    args: z.array(withoutNul).default([]),
    envs: Variables.default({}),
    cwd: withoutNul.optional(),
  }),
  pty: Terminal.optional(),
  tag: z.string().optional(),
  stdin: z.boolean().default(true),
})

const bytes = z
  .string()
  .refine((text) => !/[^\w+/=-]/.test(text), 'is not base64')
  .transform((text) => Buffer.from(text, 'base64'))
const Input = z.object({ stdin: bytes.optional(), pty: bytes.optional() })
const InputEvent = z.object({ start: Selected.optional(), data: z.object({ input: Input }).optional() })

const signals = { SIGNAL_SIGKILL: 9, SIGNAL_SIGTERM: 15 } as const
const Signal = z.union([
  z.enum(['SIGNAL_SIGKILL', 'SIGNAL_SIGTERM']).transform((name) => signals[name]),
  z.int().min(1).max(64),
])

const outputNames: Partial<Record<Kind, string>> = {
  [Kind.bytes]: 'stdout',
  [Kind.stderr]: 'stderr',
  [Kind.terminal]: 'pty',
}

/** In the words of Go's `os/exec`, which programs written for E2B may look for. */
const signalWords: Record<number, string> = { 1: 'hangup', 2: 'interrupt', 9: 'killed', 15: 'terminated' }
const signalName = (number: number) =>
  signalWords[number] ?? Object.entries(constants.signals).find(([, value]) => value === number)?.[0] ?? `${number}`

function endEvent(exit: ProcessExit) {
  if ('code' in exit) {
    const status = `exit status ${exit.code}`
    return { exitCode: exit.code, exited: true, status, error: exit.code === 0 ? undefined : status }
  }
  if (exit.timedOut) throw new BerthError('deadline_exceeded', 'the command reached its timeout and was killed')
  const status = `signal: ${signalName(exit.signal)}`
  return { exitCode: -1, exited: false, status, error: exit.cause ? `${status} (${exit.cause})` : status }
}

async function relayProcess(operation: Operation, answer: Answer): Promise<void> {
  await answer.send({ event: { start: messageIn(ProcessStarted, await operation.next()) } })
  answer.keepAlive({ event: { keepalive: {} } })
  const exit = await readToEnd(operation, ({ kind, payload }) => {
    const name = outputNames[kind]
    if (!name) throw new BerthError('protocol', "the sandbox's agent sent a message amid a process's output")
    const text = payload.toString('base64')
    release(payload)
    countGarbage(text.length)
    return answer.sendAscii(`{"event":{"data":{"${name}":"`, text, '"}}}')
  })
  await answer.send({ event: { end: endEvent(checked(ProcessExit, exit)) } })
}

async function feed(operation: Operation, { stdin, pty }: z.infer<typeof Input>): Promise<void> {
  const input = pty ?? stdin ?? Buffer.alloc(0)
  for (let at = 0; at < input.length; at += limits.recordPayload) {
    await operation.writable()
    operation.write(pty ? Kind.terminal : Kind.bytes, input.subarray(at, at + limits.recordPayload))
  }
}

/** Runs `send` while listening for the agent, which stops reading if the process refuses its input. */
async function deliver(operation: Operation, send: () => Promise<void>): Promise<object> {
  await Promise.all([readToEnd(operation), send().then(() => operation.end())])
  return {}
}

const empty = () => ({})

export const processService: Record<string, Method> = {
  Start: serverStreaming('startProcess', Start, ({ process, pty, tag, stdin }, exchange, answer) => {
    const request = {
      command: process,
      terminal: pty?.size,
      tag,
      stdin,
      user: userOf(exchange),
      timeoutMs: timeoutOf(exchange),
    }
    return relayProcess(exchange.open('startProcess', request), answer)
  }),

  Connect: serverStreaming('attachProcess', Selected, (selected, exchange, answer) => {
    const operation = exchange.open('attachProcess', selected)
    answer.enforceTimeout(operation)
    return relayProcess(operation, answer)
  }),

  List: unary('listProcesses', z.object({}), async (_, exchange) => {
    const processes = await exchange.collect(exchange.open('listProcesses', {}), ProcessInfo)
    return { processes: processes.map(({ pid, tag, command }) => ({ pid, tag, config: command })) }
  }),

  SendInput: unary('sendInput', Selected.extend({ input: Input }), ({ process, input }, exchange) => {
    const operation = exchange.open('sendInput', { process })
    return deliver(operation, () => feed(operation, input))
  }),

  StreamInput: streaming('sendInput', async (exchange, answer) => {
    const events = messagesOf(exchange, InputEvent)
    const start = (await events.next()).value?.start
    if (!start) throw new BerthError('invalid_argument', 'the first message must name the process')
    const operation = exchange.open('sendInput', start)
    answer.enforceTimeout(operation)
    const forward = async () => {
      for await (const { start, data } of events) {
        if (start) throw new BerthError('invalid_argument', 'a stream of input cannot change its process')
        if (data) await feed(operation, data.input)
      }
    }
    await answer.send(await deliver(operation, forward))
  }),

  CloseStdin: unary('closeInput', Selected, (selected, exchange) => exchange.ask('closeInput', selected).then(empty)),

  SendSignal: unary('signalProcess', Selected.extend({ signal: Signal }), (request, exchange) =>
    exchange.ask('signalProcess', request).then(empty),
  ),

  Update: unary('resizeTerminal', Selected.extend({ pty: Terminal }), ({ process, pty }, exchange) =>
    exchange.ask('resizeTerminal', { process, size: pty.size }).then(empty),
  ),
}
