import { type Cancel, type Clock, every } from '../common/clock.ts'
import { hasCode, messageOf } from '../common/errors.ts'
import type { Log } from '../common/log.ts'

/** Repeats a task for good. An outage is worth one line when it begins; anything else is a fault of Berth's. */
export function startChore(
  { clock, log }: { clock: Clock; log: Log },
  name: string,
  ms: number,
  run: () => Promise<unknown>,
): Cancel {
  let isFailing = false
  return every(clock, ms, async () => {
    try {
      await run()
      isFailing = false
    } catch (err) {
      if (!hasCode(err, 'no_answer', 'unavailable')) log.error({ err }, `could not ${name}`)
      else if (!isFailing && hasCode(err, 'unavailable'))
        log.warn({ reason: messageOf(err) }, `cannot ${name} just now`)
      isFailing = true
    }
  })
}
