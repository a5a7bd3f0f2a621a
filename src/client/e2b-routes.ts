import type { z } from 'zod'
import type * as requests from '../edge/e2b/requests.ts'
import type * as views from '../edge/e2b/views.ts'

/** As it comes out of JSON. */
export type Received<T> = { [Key in keyof T]: T[Key] extends Date ? string : T[Key] }

type Route<Body = undefined, Answer = void, Query = undefined> = { body: Body; answer: Answer; query: Query }
type Connection = ReturnType<typeof views.connectionView>

interface TemplateSummary {
  templateID: string
  names: string[]
  public: boolean
  buildID: string
  buildStatus: 'waiting' | 'building' | 'ready' | 'error'
  buildCount: number
  cpuCount: number
  memoryMB: number
  diskSizeMB: number
  updatedAt: string
}

interface BuildStatus {
  status: TemplateSummary['buildStatus']
  logEntries: { timestamp: string; level: string; message: string; step: string }[]
  reason?: { message: string }
}

/** The part of E2B's REST API that Berth's own programs use. Times to live are in seconds. */
export interface E2bRoutes {
  'POST /sandboxes': Route<z.input<typeof requests.NewSandbox>, Connection>
  'DELETE /sandboxes/{id}': Route
  'POST /sandboxes/{id}/connect': Route<z.input<typeof requests.Connect>, Connection>
  'POST /sandboxes/{id}/timeout': Route<z.input<typeof requests.SetTimeout>>
  'POST /sandboxes/{id}/pause': Route<z.input<typeof requests.Pause>>
  'POST /sandboxes/{id}/fork': Route<
    z.input<typeof requests.Fork>,
    ({ sandbox: Connection } | { error: { message: string } })[]
  >
  'GET /templates': Route<undefined, TemplateSummary[]>
  'GET /templates/{id}/builds/{build}/status': Route<undefined, BuildStatus, { logsOffset: number }>
  'DELETE /templates/{id}': Route
  'GET /sandboxes/{id}/metrics': Route<
    undefined,
    Received<ReturnType<typeof views.metricView>>[],
    { start?: number; end?: number }
  >
}
