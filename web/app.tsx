import { useEffect, useMemo, useState } from 'preact/hooks'
import { BerthClient } from '../src/client/client.ts'
import { hasCode } from '../src/common/errors.ts'
import { SECOND } from '../src/common/limits.ts'
import { Overview } from './overview/overview.tsx'
import { useLoad } from './requests.ts'
import { HOME, useRoute } from './route.ts'
import { SandboxPage } from './sandbox/page.tsx'
import { Shell } from './sandbox/shell.ts'
import { SessionContext, sessionFor, useKey } from './session.ts'
import { SignIn } from './sign-in.tsx'
import { Button } from './ui/button.tsx'
import { Notice, Trouble } from './ui/notice.tsx'

const HEARTBEAT = 3 * SECOND
/** Anything else cannot be put in a header, and is no key. */
const SENDABLE = /^[!-~]+$/

export function App() {
  const [key, setKey] = useKey()
  const [wasRefused, setRefused] = useState(false)
  if (!key || !SENDABLE.test(key)) return <SignIn wasRefused={wasRefused || Boolean(key)} onKey={setKey} />
  const signOut = (isRefusal: boolean) => {
    setRefused(isRefusal)
    setKey(null)
  }
  return <SignedIn key={key} secret={key} signOut={signOut} />
}

function SignedIn({ secret, signOut }: { secret: string; signOut(isRefusal: boolean): void }) {
  const client = useMemo(() => new BerthClient(location.origin, secret), [secret])
  const { value: key, error } = useLoad((signal) => client.call('GET /key', { signal }), [client], HEARTBEAT)
  const session = useMemo(() => key && sessionFor(client, key), [client, key?.id])
  const { sandbox, tab } = useRoute()
  const isUnreachable = hasCode(error, 'no_answer', 'protocol', 'unavailable')
  useEffect(() => {
    if (hasCode(error, 'unauthenticated')) signOut(true)
  }, [error])
  useEffect(() => () => Shell.closeAll(), [])

  return (
    <>
      <header class="top">
        <a class="brand" href={HOME}>
          <img src="icon.svg" alt="" width="22" height="22" />
          Berth
        </a>
        {key && (
          <span class="tenant" title={`This key's scopes: ${key.scopes.join(', ')}`}>
            {key.tenant}
          </span>
        )}
        {session?.may.read && !session.may.change && <span class="tag">Read only</span>}
        <span class="spacer" />
        {(key || isUnreachable) && (
          <span class={`state ${isUnreachable ? 'bad' : 'good'}`}>{isUnreachable ? 'Offline' : 'Live'}</span>
        )}
        <Button look="quiet" onClick={() => signOut(false)}>
          Sign out
        </Button>
      </header>
      <main class={isUnreachable ? 'stale' : undefined}>
        {isUnreachable ? (
          <Notice tone="bad">The server cannot be reached. This page may be out of date, and keeps trying.</Notice>
        ) : (
          !key && <Trouble error={error} />
        )}
        <SessionContext.Provider value={session}>
          {session &&
            (sandbox && session.may.read ? <SandboxPage key={sandbox} id={sandbox} tab={tab} /> : <Overview />)}
        </SessionContext.Provider>
      </main>
    </>
  )
}
