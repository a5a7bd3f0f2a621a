import { createServer, type IncomingMessage, type ServerResponse } from 'node:http'
import { z } from 'zod'
import { BerthError, errorCodes, toBerthError } from '../../common/errors.ts'
import { limits, MiB } from '../../common/limits.ts'
import { parse, parseJson } from '../../common/parse.ts'
import { INTERPRETER_PORT } from '../../wire/guest-layout.ts'
import { answer } from './answer.ts'
import { LANGUAGES } from './context.ts'
import { Contexts } from './contexts.ts'
import { VARIABLE_NAME } from './kernel.ts'

const SHORT_NAMES = new Map([
  ['js', 'javascript'],
  ['ts', 'typescript'],
])

const language = z
  .string()
  .toLowerCase()
  .transform((name) => SHORT_NAMES.get(name) ?? name)
  .pipe(z.enum(LANGUAGES))
  .nullish()
const withoutNul = z.string().regex(/^[^\0]*$/, 'must not contain NUL')

const NewContext = z.object({ language, cwd: withoutNul.nullish() })
const Execution = z
  .object({
    code: z.string(),
    context_id: z.string().nullish(),
    language,
    env_vars: z.record(z.string().regex(VARIABLE_NAME), withoutNul).nullish(),
  })
  .refine(({ context_id, language }) => !context_id || !language, 'give a context or a language, not both')

async function bodyOf<Schema extends z.ZodType>(request: IncomingMessage, schema: Schema) {
  const chunks: Buffer[] = []
  let size = 0
  for await (const chunk of request) {
    size += chunk.length
    if (size <= limits.codeRequest) chunks.push(chunk)
  }
  if (size > limits.codeRequest)
    throw new BerthError('too_large', `the request is over ${limits.codeRequest / MiB} MiB; upload a file instead`)
  return parse(schema, parseJson(Buffer.concat(chunks), 'the body'), 'request')
}

const reply = (response: ServerResponse, body: unknown, status = 200) =>
  void response.writeHead(status, { 'content-type': 'application/json' }).end(JSON.stringify(body))

async function route(contexts: Contexts, request: IncomingMessage, response: ServerResponse): Promise<void> {
  const [path = ''] = (request.url ?? '').split('?')
  const [, id = '', action = ''] = /^\/contexts\/([^/]+)(.*)$/.exec(path) ?? []
  switch (`${request.method} ${id ? `/contexts/{id}${action}` : path}`) {
    case 'POST /execute': {
      const { code, context_id, language, env_vars } = await bodyOf(request, Execution)
      const context = context_id ? contexts.get(context_id) : contexts.defaultFor(language ?? 'python')
      return answer(response, context, { code, env: env_vars ?? {} })
    }
    case 'POST /contexts': {
      const { language, cwd } = await bodyOf(request, NewContext)
      return reply(response, await contexts.create(language ?? 'python', cwd ?? ''))
    }
    case 'GET /contexts':
      return reply(response, contexts.list())
    case 'POST /contexts/{id}/restart':
      await contexts.get(id).restart()
      return reply(response, {})
    case 'DELETE /contexts/{id}':
      contexts.remove(contexts.get(id))
      return reply(response, {})
    case 'GET /health':
      return reply(response, 'OK')
    default:
      throw new BerthError('not_found', `the code interpreter has no ${request.method} ${path}`)
  }
}

/** The code interpreter. It listens once Python is ready, and leaves it to the edge to check callers. */
export async function serveInterpreter(): Promise<void> {
  const contexts = new Contexts()
  await contexts.defaultFor('python').restart()
  // It never closes a connection for being idle: the edge could be sending a call on it, and would not repeat that.
  const server = createServer({ keepAliveTimeout: 0, requestTimeout: 0, noDelay: true }, (request, response) => {
    route(contexts, request, response).catch((error) => {
      const { code, message } = toBerthError(error)
      const status = errorCodes[code].http
      if (response.headersSent) response.destroy()
      else reply(response, { code: status, message }, status)
    })
  })
  server.listen(INTERPRETER_PORT, '127.0.0.1')
}
