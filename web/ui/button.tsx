import type { ComponentChildren } from 'preact'
import { Icon, type IconName } from './icon.tsx'

interface Props {
  look?: 'primary' | 'danger' | 'quiet'
  type?: 'submit'
  icon?: IconName
  /** For screen readers, where the text alone does not say enough. */
  label?: string
  isBusy?: boolean
  isDisabled?: boolean
  onClick?(): unknown
  children?: ComponentChildren
}

/** One that cannot be used just now keeps the keyboard's focus, which `disabled` would drop. */
export function Button({ look, type, icon, label, isBusy, isDisabled, onClick, children }: Props) {
  const isInert = Boolean(isBusy || isDisabled)
  return (
    <button
      type={type ?? 'button'}
      class={`button ${look ?? ''}`}
      aria-label={label}
      aria-busy={isBusy}
      aria-disabled={isInert}
      onClick={(event) => (isInert ? event.preventDefault() : onClick?.())}
    >
      {isBusy ? <span class="spinner" /> : icon && <Icon name={icon} />}
      {children}
    </button>
  )
}
