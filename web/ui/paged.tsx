import { useState } from 'preact/hooks'
import { Button } from './button.tsx'

const PAGE = 100

/** Keeps a long list quick: the rows to draw, and the footer that offers more. */
export function usePaged<T>(all: T[]) {
  const [limit, setLimit] = useState(PAGE)
  const footer = all.length > limit && (
    <footer class="more">
      <span class="faint">
        {limit.toLocaleString()} of {all.length.toLocaleString()}
      </span>
      <Button onClick={() => setLimit(limit + PAGE)}>Show more</Button>
    </footer>
  )
  return [all.slice(0, limit), footer] as const
}
