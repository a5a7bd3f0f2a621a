import type { ComponentChildren, TargetedEvent } from 'preact'
import { useId, useLayoutEffect, useRef } from 'preact/hooks'
import { useAction } from '../requests.ts'
import { Button } from './button.tsx'
import { Trouble } from './notice.tsx'

interface Props {
  title: string
  verb: string
  isDangerous?: boolean
  /** Gets each named field's value. If it fails, the dialog stays open and says why. */
  onSubmit(fields: Record<string, string | undefined>): Promise<unknown>
  onClose(): void
  children: ComponentChildren
}

export function Dialog({ title, verb, isDangerous, onSubmit, onClose, children }: Props) {
  const [dialog, heading] = [useRef<HTMLDialogElement>(null), useId()]
  const { busy, error, run } = useAction()
  const close = () => dialog.current?.close()
  useLayoutEffect(() => dialog.current?.showModal(), [])
  function submit(event: TargetedEvent<HTMLFormElement>): void {
    event.preventDefault()
    const fields = Object.fromEntries(new FormData(event.currentTarget)) as Record<string, string>
    void run(verb, () => onSubmit(fields).then(close))
  }

  return (
    <dialog ref={dialog} aria-labelledby={heading} onClose={onClose}>
      <form onSubmit={submit}>
        <h2 id={heading}>{title}</h2>
        {children}
        <Trouble error={error} />
        <footer>
          <Button onClick={close}>{busy ? 'Close' : 'Cancel'}</Button>
          <Button type="submit" look={isDangerous ? 'danger' : 'primary'} isBusy={Boolean(busy)}>
            {verb}
          </Button>
        </footer>
      </form>
    </dialog>
  )
}
