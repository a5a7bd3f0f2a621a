import { useEffect, useState } from 'preact/hooks'

export const HOME = '#/'
export const sandboxLink = (id: string, tab?: string) => `#/sandboxes/${id}${tab ? `/${tab}` : ''}`

export function go(link: string): void {
  location.hash = link
}

function current() {
  const [, sandbox, tab] = /^#\/sandboxes\/(\w+)(?:\/(\w+))?$/.exec(location.hash) ?? []
  return { sandbox, tab }
}

export function useRoute() {
  const [route, setRoute] = useState(current)
  useEffect(() => {
    const look = () => setRoute(current())
    addEventListener('hashchange', look)
    look()
    return () => removeEventListener('hashchange', look)
  }, [])
  return route
}

export function useTitle(title: string): void {
  useEffect(() => {
    document.title = `${title} · Berth`
  }, [title])
}
