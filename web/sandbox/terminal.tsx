import { useEffect, useLayoutEffect, useMemo, useRef, useState } from 'preact/hooks'
import type { Sandbox } from '../../src/edge/berth/shapes.ts'
import { sentence } from '../format.ts'
import { useSession } from '../session.ts'
import { Button } from '../ui/button.tsx'
import { isInTransit } from '../ui/state.tsx'
import { Shell, type ShellStatus } from './shell.ts'

function describe(status: ShellStatus, { state, execution }: Sandbox): string {
  const hasShell = status.name === 'open' || status.name === 'detached'
  if (state === 'paused') return `The sandbox is paused. Resume it to ${hasShell ? 'attach again' : 'open a shell'}.`
  if (isInTransit(state)) return 'Waiting for the sandbox…'
  if (state !== 'running') return `The sandbox ${state === 'ended' ? 'has' : 'is'} ${state}.`
  if (status.name === 'ended') return sentence(status.why)
  if (status.name === 'detached') return 'The connection to the shell was cut.'
  return status.name === 'open' ? `Connected through ${execution?.worker}` : 'Opening a shell…'
}

export function Terminal({ sandbox }: { sandbox: Sandbox }) {
  const { client } = useSession()
  const shell = useMemo(() => Shell.of(client, sandbox.id), [client, sandbox.id])
  const [frame, toggle] = [useRef<HTMLDivElement>(null), useRef<HTMLInputElement>(null)]
  const [status, setStatus] = useState(shell.status)
  const { screen } = shell
  const isRunning = sandbox.state === 'running'
  const isOpen = status.name === 'open'
  const isIdle = status.name === 'detached' || status.name === 'ended'

  useLayoutEffect(() => {
    shell.onChange = () => setStatus(shell.status)
    // Tab belongs to the shell, so the keyboard needs another way out.
    screen.attachCustomKeyEventHandler((event) => {
      if (!(event.shiftKey && event.key === 'F6')) return true
      event.preventDefault()
      toggle.current?.focus()
      return false
    })
    return shell.showIn(frame.current as HTMLElement)
  }, [shell])
  useEffect(() => {
    if (isRunning && shell.status.name === 'unopened') void shell.start()
  }, [shell, isRunning])
  useEffect(() => {
    if (isOpen) screen.focus()
  }, [isOpen])

  return (
    <div class="terminal-card">
      <div ref={frame} class={`screen ${isOpen ? '' : 'inactive'}`} />
      <footer>
        <span role="status" class={`line ${isOpen && isRunning ? 'good' : 'idle'}`}>
          {describe(status, sandbox)}
        </span>
        {isRunning && status.name === 'detached' && (
          <Button look="primary" onClick={() => shell.attach(status.pid)}>
            Attach again
          </Button>
        )}
        {isRunning && isIdle && <Button onClick={() => shell.start()}>New shell</Button>}
        <span class="spacer" />
        <span class="wide" hidden={!isOpen}>
          <kbd>Shift+F6</kbd> leaves
        </span>
        <label hidden={!isOpen}>
          <input
            ref={toggle}
            type="checkbox"
            defaultChecked={screen.options.screenReaderMode}
            onChange={({ currentTarget }) => {
              screen.options.screenReaderMode = currentTarget.checked
            }}
          />
          Screen reader
        </label>
      </footer>
    </div>
  )
}
