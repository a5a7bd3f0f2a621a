import { shellQuote } from '../common/shell.ts'
import { guestCommand, INTERPRETER_PORT } from '../wire/guest-layout.ts'
import type { BuildSettings } from './parts.ts'
import type { Recipe } from './recipe.ts'

/** ipykernel, pandas, matplotlib and openpyxl, with all that they need under the base template's Python. */
export const PYTHON_PACKAGES = `
  asttokens==3.0.2 comm==0.2.3 contourpy==1.4.0 cycler==0.12.1 debugpy==1.8.23 et-xmlfile==2.0.0 executing==2.3.0
  fonttools==4.69.1 ipykernel==7.4.0 ipython-pygments-lexers==1.2.0 ipython==9.19.1 jedi==0.20.2
  jupyter-client==8.10.0 jupyter-core==5.9.1 kiwisolver==1.5.1 matplotlib-inline==0.2.2 matplotlib==3.11.2
  nest-asyncio2==1.7.4 numpy==2.6.0 openpyxl==3.1.5 packaging==26.4 pandas==3.1.2 parso==0.8.8 pexpect==4.9.0
  pillow==13.0.0 platformdirs==4.16.0 prompt-toolkit==3.0.53 psutil==7.2.2 ptyprocess==0.7.0 pure-eval==0.2.4
  pygments==2.21.1 pyparsing==3.3.4 python-dateutil==4.0.0 pyzmq==27.3.0 stack-data==0.6.3 tornado==6.6.2
  traitlets==5.16.1 typing-extensions==4.16.0 tzdata==2026.6 wcwidth==0.9.7`
  .trim()
  .split(/\s+/)

/** Compiles the modules that are commonly loaded, which are a small part of all, and lists the fonts. */
const WARM_UP = `
import io, ipykernel.kernelapp, ipykernel.debugger, matplotlib_inline.backend_inline, pandas
book = io.BytesIO()
pandas.DataFrame({"a": [1]}).to_excel(book)
frame = pandas.read_excel(book)
frame.to_html()
frame.plot().figure.savefig(io.BytesIO())`

function indexOptions(url: string | undefined): string[] {
  if (!url) return []
  const { protocol, host } = new URL(url)
  return ['--index-url', url, ...(protocol === 'http:' ? ['--trusted-host', host] : [])]
}

/** How it is built. */
export function codeInterpreter({ pipIndexUrl, interpreterBuild }: BuildSettings): Recipe {
  const install = [
    ...['python3', '-m', 'pip', 'install', '--no-deps', '--ignore-installed', '--only-binary=:all:', '--no-compile'],
    ...['--no-cache-dir', '--disable-pip-version-check', '--root-user-action=ignore', '--progress-bar=off'],
    ...indexOptions(pipIndexUrl),
    ...PYTHON_PACKAGES,
  ]
  return {
    origin: { template: 'base' },
    steps: [
      { type: 'RUN', user: 'root', command: install.map(shellQuote).join(' ') },
      { type: 'RUN', user: 'root', command: `HOME=~user python3 -c ${shellQuote(WARM_UP)} && chown -R user: ~user` },
    ],
    start: {
      user: 'root',
      // A server that a signal ends is started again. One that gives up fails the build.
      // The snapshot holds the server itself, so the comment makes another build of that another recipe.
      command: `while ${guestCommand('interpreter').join(' ')}; status=$?; ((status > 128)); do sleep 0.1; done; exit $status # ${interpreterBuild}`,
      ready: `curl --silent --fail --noproxy '*' http://127.0.0.1:${INTERPRETER_PORT}/health`,
    },
    guardedPorts: [INTERPRETER_PORT],
  }
}
