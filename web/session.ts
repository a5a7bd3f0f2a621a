import { createContext } from 'preact'
import { useContext, useEffect, useState } from 'preact/hooks'
import type { BerthClient } from '../src/client/client.ts'
import type { Answer } from '../src/edge/berth/routes.ts'

const STORED = 'berth-key'

interface Session {
  client: BerthClient
  may: { read: boolean; change: boolean; operate: boolean }
}

export const SessionContext = createContext<Session | undefined>(undefined)
export const useSession = () => useContext(SessionContext) as Session

export function sessionFor(client: BerthClient, { scopes }: Answer<'GET /key'>): Session {
  const change = scopes.includes('sandboxes')
  return { client, may: { read: change || scopes.includes('read'), change, operate: scopes.includes('operator') } }
}

/** Moves a key that came in the address out of it, and out of the tab's history. */
function currentKey(): string | null {
  const given = new URLSearchParams(location.hash.slice(1)).get('key')
  if (given !== null) {
    history.replaceState(null, '', location.pathname)
    sessionStorage.setItem(STORED, given)
  }
  return sessionStorage.getItem(STORED)
}

/** This tab's key, and how to set or forget it. */
export function useKey() {
  const [key, setKey] = useState(currentKey)
  useEffect(() => {
    const look = () => setKey(currentKey())
    addEventListener('hashchange', look)
    return () => removeEventListener('hashchange', look)
  }, [])
  function store(next: string | null): void {
    if (next) sessionStorage.setItem(STORED, next)
    else sessionStorage.removeItem(STORED)
    setKey(next)
  }
  return [key, store] as const
}
