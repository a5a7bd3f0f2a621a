import { useEffect, useRef, useState } from 'preact/hooks'
import { BerthError } from '../src/common/errors.ts'
import { SECOND } from '../src/common/limits.ts'

const PATIENCE = 15 * SECOND
/** A slow answer is asked for less often, so that an open page cannot keep a busy server busier. */
const REST_PER_WAIT = 3

interface Loaded<T> {
  /** The last answer, which an error leaves in place. */
  value?: T
  error?: unknown
  /** Asks again now. */
  refresh(): Promise<void>
}

/** Loads when `inputs` change. With `every`, it also does so that often, but never while the tab is hidden. */
export function useLoad<T>(load: (signal: AbortSignal) => Promise<T>, inputs: unknown[], every?: number): Loaded<T> {
  const [state, setState] = useState<Omit<Loaded<T>, 'refresh'>>({})
  const latest = useRef(async () => {})
  useEffect(() => {
    let current: AbortController | undefined
    let timer: number | undefined
    function stop(): void {
      current?.abort()
      clearTimeout(timer)
    }
    async function ask(): Promise<void> {
      stop()
      current = new AbortController()
      const [{ signal }, started] = [current, performance.now()]
      const deadline = every ? [AbortSignal.timeout(PATIENCE)] : []
      const outcome = await load(AbortSignal.any([signal, ...deadline])).then(
        (value) => ({ value, error: undefined }),
        (error) => ({ error: deadline[0]?.aborted ? new BerthError('no_answer', 'the server is silent') : error }),
      )
      if (signal.aborted) return
      setState((before) => ({ ...before, ...outcome }))
      const rest = outcome.error ? 0 : REST_PER_WAIT * (performance.now() - started)
      if (every) timer = window.setTimeout(askIfSeen, Math.max(every, rest))
    }
    const askIfSeen = () => every && !document.hidden && ask()
    latest.current = ask
    void ask()
    document.addEventListener('visibilitychange', askIfSeen)
    return () => {
      document.removeEventListener('visibilitychange', askIfSeen)
      latest.current = async () => {}
      stop()
    }
  }, inputs)
  return { ...state, refresh: () => latest.current() }
}

/** Runs what the user asks for, one thing at a time. `busy` is the name of what is under way. */
export function useAction() {
  const [state, setState] = useState<{ busy?: string; error?: unknown }>({})
  async function run(name: string, action: () => Promise<unknown>): Promise<void> {
    if (state.busy) return
    setState({ busy: name })
    await action().then(
      () => setState({}),
      (error) => setState({ error }),
    )
  }
  return { ...state, run }
}
