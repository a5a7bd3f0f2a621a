import { BerthError } from '../../common/errors.ts'
import { limits } from '../../common/limits.ts'
import type { FileEvent } from '../../wire/guest-messages.ts'
import type { WatchTarget } from '../../wire/operations.ts'
import type { Stream } from '../../wire/stream.ts'
import { eventsLost, TreeWatch } from './tree-watch.ts'

/** Streams events until the caller leaves. An empty message first says that the watch has begun. */
export function watch(target: WatchTarget, stream: Stream): Promise<void> {
  return new Promise((resolve, reject) => {
    const tree = new TreeWatch(target, {
      event(event) {
        if (stream.backlog > limits.watchBacklog) throw eventsLost()
        stream.send(event)
      },
      failed: reject,
    })
    stream.send({})
    stream.whenAborted(() => {
      tree.close()
      resolve()
    })
  })
}

/** Watches whose callers poll for the events. */
const watchers = new Map<string, { tree: TreeWatch; events: FileEvent[]; failures: unknown[] }>()

function findWatcher(id: string) {
  const watcher = watchers.get(id)
  if (!watcher) throw new BerthError('not_found', `there is no watcher ${JSON.stringify(id)}`)
  return watcher
}

export function createWatcher(target: WatchTarget): { id: string } {
  if (watchers.size >= limits.watchers) {
    throw new BerthError('limit_reached', `a sandbox can have ${limits.watchers} polled watchers; stop one first`)
  }
  const events: FileEvent[] = []
  const failures: unknown[] = []
  const tree = new TreeWatch(target, {
    event(event) {
      if (events.push(event) > limits.watcherEvents) throw eventsLost()
    },
    failed: (error) => failures.push(error),
  })
  const id = crypto.randomUUID()
  watchers.set(id, { tree, events, failures })
  return { id }
}

export function drainWatcher({ id }: { id: string }, stream: Stream): void {
  const { tree, events, failures } = findWatcher(id)
  tree.poll()
  if (events.length === 0 && failures.length > 0) throw failures[0]
  for (const event of events.splice(0)) stream.send(event)
}

export function removeWatcher({ id }: { id: string }): void {
  findWatcher(id).tree.close()
  watchers.delete(id)
}
