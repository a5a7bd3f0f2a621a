import { Hono } from 'hono'
import { etag } from 'hono/etag'
import { NONCE, secureHeaders } from 'hono/secure-headers'
import { getMimeType } from 'hono/utils/mime'
import { BerthError } from '../common/errors.ts'

/** The text of what web/ is bundled to, by file name. Empty if that failed. */
export type DashboardFiles = Record<string, string>

const [NONE, SELF] = [["'none'"], ["'self'"]]

const headers = secureHeaders({
  contentSecurityPolicy: {
    defaultSrc: NONE,
    // Not 'self': signed URLs serve sandboxes' files on this origin.
    scriptSrc: [NONCE],
    workerSrc: NONE,
    // xterm.js writes style elements.
    styleSrc: [...SELF, "'unsafe-inline'"],
    imgSrc: SELF,
    connectSrc: SELF,
    baseUri: NONE,
    formAction: NONE,
    frameAncestors: NONE,
    // No string can become markup, whoever's mistake it is.
    requireTrustedTypesFor: ["'script'"],
    trustedTypes: NONE,
  },
  xFrameOptions: 'DENY',
  // It would bind the sandboxes' host names too, and is the operator's choice.
  strictTransportSecurity: false,
})

const page = (nonce: string | undefined) => `<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<title>Berth</title>
<link rel="icon" href="icon.svg">
<link rel="stylesheet" href="main.css">
<script type="module" src="main.js" nonce="${nonce}"></script>
<body><noscript>The dashboard needs JavaScript.</noscript></body>
</html>
`

/** The dashboard's page and files. They hold no data, so they need no key: the page asks for one. */
export function dashboard(files: Promise<DashboardFiles>) {
  async function file(name: string): Promise<string> {
    const all = await files
    if (!all['main.js'])
      throw new BerthError('unavailable', "the dashboard could not be built; see the server's output")
    if (!Object.hasOwn(all, name)) throw new BerthError('not_found', `the dashboard has no file ${name}`)
    return all[name] as string
  }

  return new Hono()
    .on('GET', ['/', '/dashboard'], (c) => c.redirect('/dashboard/'))
    .get('/dashboard/', headers, async (c) => {
      await file('main.js')
      return c.html(page(c.get('secureHeadersNonce')), 200, { 'cache-control': 'no-store' })
    })
    .get('/dashboard/:name', headers, etag(), async (c) => {
      const name = c.req.param('name')
      return c.body(await file(name), 200, { 'content-type': getMimeType(name) ?? '', 'cache-control': 'no-cache' })
    })
}
