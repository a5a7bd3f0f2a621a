import { z } from 'zod'
import { version } from '../../../package.json'
import { METRICS_TYPE } from '../../common/meter.ts'
import { routeList } from './routes.ts'
import { Failure } from './shapes.ts'

const ABOUT = "Berth's own routes. The same port serves E2B's REST API and sandbox protocol, which E2B documents."
const BYTES = { 'application/octet-stream': {} }

/** `POST /sandboxes/{id}/move` gives `postSandboxesIdMove`. */
const operationId = (name: string) => name.toLowerCase().replaceAll(/\W+(\w?)/g, (_, first) => first.toUpperCase())

export function openApiDocument() {
  const schemas = {}
  function jsonSchema(shape: z.ZodType, io: 'input' | 'output') {
    // As an array's item, so that a named shape is always a reference.
    const text = JSON.stringify(z.toJSONSchema(z.array(shape), { io }))
    const { $defs, items } = JSON.parse(text.replaceAll('"#/$defs/', '"#/components/schemas/'))
    Object.assign(schemas, $defs)
    return items
  }
  const json = (shape: z.ZodType, io: 'input' | 'output') => ({ 'application/json': { schema: jsonSchema(shape, io) } })

  const paths: Record<string, object> = {}
  for (const { name, method, path, summary, scopes, query, body, answer, status = 200, upgrade } of routeList) {
    const inPath = [...path.matchAll(/\{(\w+)\}/g)].map(([, name]) => ({ name, in: 'path', required: true }))
    const inQuery = Object.entries<object>(query ? jsonSchema(query, 'input').properties : {})
    const content = answer === 'metrics' ? { [METRICS_TYPE]: {} } : answer && json(answer, 'output')
    const success = upgrade
      ? { 101: { description: `With \`Upgrade: ${upgrade}\`` } }
      : { [answer ? status : 204]: { description: 'Success', content } }
    const operation = {
      operationId: operationId(name),
      summary,
      security: scopes.map((scope) => ({ key: [scope] })),
      parameters: [
        ...inPath.map((parameter) => ({ ...parameter, schema: { type: 'string' } })),
        ...inQuery.map(([name, schema]) => ({ name, in: 'query', schema })),
      ],
      requestBody: body && { content: body === 'bytes' ? BYTES : json(body, 'input') },
      responses: { ...success, default: { description: 'Failure', content: json(Failure, 'output') } },
    }
    paths[path] = { ...paths[path], [method.toLowerCase()]: operation }
  }
  const securitySchemes = { key: { type: 'apiKey', in: 'header', name: 'X-API-Key' } }
  const info = { title: 'Berth', version, description: ABOUT }
  return { openapi: '3.1.0', info, paths, components: { schemas, securitySchemes } }
}
