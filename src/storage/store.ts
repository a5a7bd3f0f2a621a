import { claim } from './claim.ts'
import { FolderBlobs } from './folder-blobs.ts'
import { Generations } from './generations.ts'
import { SnapshotStore } from './snapshot-store.ts'

/** What a cluster's workers share. */
export interface Store {
  snapshots: SnapshotStore
  generations: Generations
  /** Fails if the store belongs to another cluster. Returns the store's own ID. */
  claim(cluster: string): Promise<string>
}

export function storeInFolder(data: { root: string; snapshots: string }): Store {
  const blobs = new FolderBlobs(data.root)
  return {
    snapshots: new SnapshotStore(data.snapshots),
    generations: new Generations(blobs),
    claim: (cluster) => claim(blobs, cluster),
  }
}
