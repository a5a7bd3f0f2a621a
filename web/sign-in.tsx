import { useEffect, useRef } from 'preact/hooks'
import { useTitle } from './route.ts'
import { Button } from './ui/button.tsx'
import { Notice } from './ui/notice.tsx'

export function SignIn({ wasRefused, onKey }: { wasRefused: boolean; onKey(key: string): void }) {
  const input = useRef<HTMLInputElement>(null)
  useTitle('Sign in')
  useEffect(() => input.current?.focus(), [])
  function submit(event: Event): void {
    event.preventDefault()
    onKey(input.current?.value.trim() ?? '')
  }

  return (
    <main class="sign-in">
      <img src="icon.svg" alt="" width="44" height="44" />
      <h1>Sign in to Berth</h1>
      <form class="card" onSubmit={submit}>
        <label class="field">
          API key
          <input ref={input} type="password" class="mono" placeholder="e2b_…" autocomplete="off" required />
        </label>
        {wasRefused && (
          <Notice tone="bad">This server does not know that key. It may have expired or been revoked.</Notice>
        )}
        <Button look="primary" type="submit">
          Sign in
        </Button>
      </form>
      <p class="faint">
        The key stays in this tab. On the server, <code>berth dashboard</code> prints a link that signs you in.
      </p>
    </main>
  )
}
