import type { ExitStatus } from '../../linux/spawn.ts'
import { encodeFrame, FrameType } from '../../wire/frame.ts'

// Set-uid programs do not work in older gVisor, so `sudo` asks the agent to start the command. It sends its three
// standard descriptors, a request and then any signals; the agent answers once, when the command has ended.

/** Only root and the group `sudo` can connect. */
export const SUDO_SOCKET = '/dev/.sudo'

/** Its strings are in Latin-1, which keeps every byte. */
export interface SudoRequest {
  user: string
  group?: string
  /** Run the target user's shell, as a login shell or a plain one. */
  shell?: 'login' | 'plain'
  setHome: boolean
  argv: string[]
  env: Record<string, string>
  cwd: string
  /** A terminal that the command should have as its controlling one and its stdin. */
  terminal?: string
}

export type SudoMessage = { request: SudoRequest } | { signal: number }
export type SudoAnswer = ExitStatus | { error: string }

export const sudoFrame = (body: SudoMessage | SudoAnswer) =>
  encodeFrame(FrameType.data, 0, { payload: JSON.stringify(body) })
