import { existsSync, readFileSync } from 'node:fs'
import type { RequestListener } from 'node:http'
import { join } from 'node:path'
import type { Sandbox } from 'e2b'

const WHEEL = 'tiny-1.0-py3-none-any.whl'
const MAKE_WHEEL = `
import sys, zipfile
with zipfile.ZipFile(sys.argv[1], 'w') as wheel:
    wheel.writestr('tiny.py', 'print("tiny is here")')
    wheel.writestr('tiny-1.0.dist-info/METADATA', 'Metadata-Version: 2.1\\nName: tiny\\nVersion: 1.0\\n')
    wheel.writestr('tiny-1.0.dist-info/WHEEL', 'Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n')
    wheel.writestr('tiny-1.0.dist-info/RECORD', '')
`
const MAKE_SITE = `set -e
mkdir -p /tmp/site && cd /tmp/site && python3 -c "$MAKE_WHEEL" ${WHEEL}
git init -q /tmp/work && echo cloned >/tmp/work/file && git -C /tmp/work add file
git -C /tmp/work -c user.name=lab -c user.email=lab@a.test commit -qm First
git clone -q --bare --template= /tmp/work repo.git && git -C repo.git update-server-info && tar -cf /tmp/site.tar .`

/** Serves `/repo.git` and a package index at `/simple`. A guest makes them, so the host needs no git or Python. */
export async function softwareSite(sandbox: Sandbox, folder: string): Promise<RequestListener> {
  await sandbox.commands.run(MAKE_SITE, { envs: { MAKE_WHEEL } })
  await new Bun.Archive(await sandbox.files.read('/tmp/site.tar', { format: 'bytes' })).extract(folder)
  return (request, response) => {
    const { pathname } = new URL(request.url ?? '', 'http://lab')
    const file = join(folder, pathname)
    if (pathname === '/simple/tiny/')
      response.writeHead(200, { 'content-type': 'text/html' }).end(`<a href="/${WHEEL}">${WHEEL}</a>`)
    else if (existsSync(file)) response.end(readFileSync(file))
    else response.writeHead(404).end()
  }
}

export const pipInstall = (origin: string) =>
  `python3 -m pip install -q --isolated --disable-pip-version-check --no-cache-dir --no-compile --retries 0 --timeout 60 --target /tmp/lib -i ${origin}/simple tiny && python3 /tmp/lib/tiny.py`
