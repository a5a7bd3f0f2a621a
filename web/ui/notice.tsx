import type { ComponentChildren } from 'preact'
import { hasCode, messageOf } from '../../src/common/errors.ts'
import { sentence } from '../format.ts'
import { Icon, type IconName } from './icon.tsx'

export const Notice = ({ tone, children }: { tone: 'bad' | 'plain'; children: ComponentChildren }) => (
  <p class={`notice ${tone}`} role={tone === 'bad' ? 'alert' : undefined}>
    {children}
  </p>
)

export const Trouble = ({ error }: { error: unknown }) =>
  error ? <Notice tone="bad">{sentence(messageOf(error))}</Notice> : null

/** For what is polled. That the server is unreachable is said once, at the top of the page. */
export const PollTrouble = ({ error }: { error: unknown }) => <Trouble error={!hasCode(error, 'no_answer') && error} />

/** Stands where there is nothing to show, and says why. */
export const Empty = ({ icon, title, children }: { icon: IconName; title: string; children?: ComponentChildren }) => (
  <div class="empty">
    <span class="emblem">
      <Icon name={icon} />
    </span>
    <h3>{title}</h3>
    {children}
  </div>
)

export const Loading = () => (
  <div class="empty" role="status" aria-label="Loading">
    <span class="spinner late" />
  </div>
)
