import { mkdirSync, mkdtempSync, rmSync, writeFileSync } from 'node:fs'
import { tmpdir } from 'node:os'
import { dirname, join } from 'node:path'
import { type BuildOptions, Sandbox, type SandboxOpts, Template, type TemplateClass } from 'e2b'
import type { Server } from '../support/server.ts'

/** A user's project folder, and E2B's client pointed at one server. */
export class Workbench {
  readonly folder = mkdtempSync(join(tmpdir(), 'berth-context-'))
  /** What the last build printed. */
  log: string[] = []

  constructor(private readonly server: Server) {}

  write(path: string, content: string | Uint8Array, mode = 0o644): void {
    mkdirSync(dirname(join(this.folder, path)), { recursive: true })
    writeFileSync(join(this.folder, path), content, { mode })
  }

  /** For `fromImage('archive:NAME')`. */
  upload(name: string, body: Buffer | ReadableStream, key = this.server.key): Promise<Response> {
    return fetch(`${this.server.url}/berth/v1/archives/${name}`, { method: 'PUT', headers: { 'x-api-key': key }, body })
  }

  template() {
    return Template({ fileContextPath: this.folder })
  }

  build(template: TemplateClass, name: string, options: Partial<BuildOptions> = {}) {
    this.log = []
    return Template.build(template, name, {
      ...this.server.client,
      onBuildLogs: ({ message }) => this.log.push(message),
      ...options,
    })
  }

  create(name: string, options: SandboxOpts = {}): Promise<Sandbox> {
    return Sandbox.create(name, { ...this.server.client, ...options })
  }

  /** What a command prints in a new sandbox of that template. */
  async output(name: string, command: string): Promise<string> {
    const sandbox = await this.create(name)
    return (await sandbox.commands.run(command).finally(() => sandbox.kill())).stdout.trim()
  }

  close(): void {
    rmSync(this.folder, { recursive: true })
  }
}

export const failureOf = (work: Promise<unknown>) =>
  work.then(
    () => 'it succeeded',
    (error: Error) => error.message,
  )
