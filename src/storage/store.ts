import { Artifacts } from './artifacts.ts'
import type { Blobs } from './blobs.ts'
import { Bucket } from './bucket.ts'
import { BucketLayout } from './bucket-layout.ts'
import { BuiltImages, type Shelf } from './built-images.ts'
import { claim } from './claim.ts'
import { FetchedArtifacts } from './fetched-artifacts.ts'
import { FolderBlobs } from './folder-blobs.ts'
import { FolderLayout } from './folder-layout.ts'
import { Generations } from './generations.ts'
import type { Layout } from './layout.ts'
import type { LocalCache } from './local-cache.ts'
import { PublishedArtifacts } from './published-artifacts.ts'
import type { S3Settings } from './s3-settings.ts'
import { SnapshotStore } from './snapshot-store.ts'

/** What a cluster's workers share, as one of them sees it. */
export interface Store {
  snapshots: SnapshotStore
  generations: Generations
  /** Fails if the store belongs to another cluster. Returns the store's own ID. */
  claim(cluster: string): Promise<string>
  artifacts: Artifacts
  images: BuiltImages
  blobs: Blobs
  /** Absent where the workers share their installation. */
  fetched?: FetchedArtifacts
}

type Folders = Record<'root' | 'snapshots' | 'artifacts', string>

const storeOn = (blobs: Blobs, layout: Layout, shelf: Shelf) => ({
  blobs,
  snapshots: new SnapshotStore(layout),
  generations: new Generations(blobs),
  images: new BuiltImages(blobs, shelf),
  claim: (cluster: string) => claim(blobs, cluster),
})

export function storeInFolder(data: Folders): Store {
  const artifacts = new Artifacts(data.artifacts)
  const shelf = { local: artifacts, remove: (digest: string) => artifacts.remove(digest) }
  return { ...storeOn(new FolderBlobs(data.root), new FolderLayout(data.snapshots), shelf), artifacts }
}

export function storeInBucket(data: Pick<Folders, 'artifacts'>, settings: S3Settings, cache: LocalCache): Store {
  const bucket = new Bucket(settings)
  const fetched = new FetchedArtifacts(new Artifacts(data.artifacts), new PublishedArtifacts(bucket), cache)
  const artifacts = new Artifacts(data.artifacts, fetched.local)
  return { ...storeOn(bucket, new BucketLayout(bucket, cache), fetched), artifacts, fetched }
}
