import { BerthError, hasCode, messageOf } from '../common/errors.ts'

export const mistake = (message: string) => new BerthError('invalid_argument', message)

/** Ends the program with this code, and says nothing unless it has a message. */
export class Exit extends Error {
  constructor(
    readonly code: number,
    message = '',
  ) {
    super(message)
  }
}

const RECOVER_ROUTE = /POST \/berth\/v1\/sandboxes\/(\w+)\/recover/
const LISTERS: Record<string, string> = {
  sandbox: 'berth ls',
  template: 'berth templates ls',
  worker: 'berth workers ls',
}

/** The server words its errors for any client. This gives the cause, and the next step in commands. */
export function advised(error: unknown, server: { url: string; keyFrom: string }): string {
  const message = messageOf(error)
  const [, paused] = /^sandbox (\w+) (?:was not found: it )?is paused/.exec(message) ?? []
  if (paused) return `sandbox ${paused} is paused\nResume it with \`berth resume ${paused}\``
  if (RECOVER_ROUTE.test(message))
    return message.replace('was not found', 'is lost').replace(RECOVER_ROUTE, '`berth recover $1`')
  if (hasCode(error, 'no_answer') && message.includes('certificate'))
    return `${message}\nIf a private CA signed it, set NODE_EXTRA_CA_CERTS to that CA's certificate file`
  if (hasCode(error, 'no_answer') && message.includes(server.url))
    return `${message.replace(/: ECONNREFUSED.*/, ': nothing listens there')}\nIf the server is not running, start it with \`sudo berth up\`; if it is elsewhere, set E2B_API_URL`
  if (hasCode(error, 'unauthenticated') && message.includes('API key'))
    return `${server.url} refused the key in ${server.keyFrom}: ${message}\nOn the server, \`sudo berth env\` prints the operator's key`
  if (hasCode(error, 'permission_denied') && message.includes('scope'))
    return `${message}\nAn operator can make such a key with \`berth keys create --scope\``
  const [, absent, unnamed] =
    /^(?:(template|sandbox) \S+ was not found$|there is no (worker) named)/.exec(message) ?? []
  const lister = LISTERS[absent ?? unnamed ?? '']
  return lister ? `${message}\n\`${lister}\` lists those that there are` : message
}
