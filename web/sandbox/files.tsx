import { useRef, useState } from 'preact/hooks'
import type { FileEntry, SandboxClient } from '../../src/client/sandbox.ts'
import { KiB, MINUTE } from '../../src/common/limits.ts'
import type { Sandbox } from '../../src/edge/berth/shapes.ts'
import { bytes } from '../format.ts'
import { useAction, useLoad } from '../requests.ts'
import { useSession } from '../session.ts'
import { Button } from '../ui/button.tsx'
import { Dialog } from '../ui/dialog.tsx'
import { Empty, Loading, Trouble } from '../ui/notice.tsx'
import { Folder, isFolder } from './folder.tsx'
import { reach, readStart } from './guest.ts'

const SHOWN_AT_MOST = 256 * KiB

async function look(guest: SandboxClient, path: string, signal: AbortSignal) {
  const entry = await guest.stat(path)
  if (isFolder(entry)) return { entry, entries: await guest.list(entry.path) }
  return { entry, ...(await readStart(guest, entry.path, SHOWN_AT_MOST, signal)) }
}

async function save(guest: SandboxClient, { path, name }: FileEntry): Promise<void> {
  // A blob's URL has this page's origin, so it must never have a type that a browser would run.
  const blob = new Blob([await (await guest.read(path)).blob()], { type: 'application/octet-stream' })
  const link = Object.assign(document.createElement('a'), { href: URL.createObjectURL(blob), download: name })
  link.click()
  setTimeout(() => URL.revokeObjectURL(link.href), MINUTE)
}

export function Files({ sandbox: { id } }: { sandbox: Sandbox }) {
  const { client } = useSession()
  // An object, so that choosing the same path again loads it again.
  const [place, setPlace] = useState({ path: '.' })
  const [clashing, setClashing] = useState<File[]>()
  const picker = useRef<HTMLInputElement>(null)
  const transfer = useAction()
  const { value, error } = useLoad(
    async (signal) => look(await reach(client, id, signal), place.path, signal),
    [client, id, place],
  )
  const open = (path: string) => setPlace({ path })
  const download = (entry: FileEntry) => transfer.run(entry.path, async () => save(await reach(client, id), entry))
  if (!value) return error ? <Trouble error={error} /> : <Loading />

  const { entry } = value
  const isTaken = (file: File) => value.entries?.some(({ name }) => name === file.name)
  async function upload(files: File[]): Promise<void> {
    const guest = await reach(client, id)
    try {
      for (const file of files) await guest.write(`${entry.path}/${file.name}`, file)
    } finally {
      open(entry.path)
    }
  }
  function picked({ currentTarget: input }: { currentTarget: HTMLInputElement }): void {
    const files = [...(input.files ?? [])]
    input.value = ''
    if (files.some(isTaken)) setClashing(files)
    else void transfer.run('upload', () => upload(files))
  }

  return (
    <div class="card">
      <div class="toolbar">
        <Crumbs path={entry.path} onOpen={open} />
        <Button look="quiet" icon="refresh" label="Refresh" onClick={() => open(entry.path)} />
        {value.entries ? (
          <Button icon="upload" isBusy={transfer.busy === 'upload'} onClick={() => picker.current?.click()}>
            Upload
          </Button>
        ) : (
          <Button icon="download" isBusy={transfer.busy === entry.path} onClick={() => download(entry)}>
            Download
          </Button>
        )}
        <input ref={picker} type="file" multiple hidden onChange={picked} />
      </div>
      <Trouble error={error ?? transfer.error} />
      {value.entries ? (
        <Folder key={entry.path} entries={value.entries} saving={transfer.busy} onOpen={open} onDownload={download} />
      ) : (
        <Text text={value.text} isCut={value.isCut} />
      )}
      {clashing && (
        <Dialog
          title="Replace what is there?"
          verb="Replace"
          isDangerous
          onSubmit={() => upload(clashing)}
          onClose={() => setClashing(undefined)}
        >
          <p>
            This folder already has {new Intl.ListFormat('en').format(clashing.filter(isTaken).map(({ name }) => name))}
            .
          </p>
        </Dialog>
      )}
    </div>
  )
}

function Crumbs({ path, onOpen }: { path: string; onOpen(path: string): void }) {
  const names = path.split('/').filter(Boolean)
  return (
    <nav class="crumbs" aria-label="Path">
      <button type="button" aria-label="Root folder" onClick={() => onOpen('/')}>
        /
      </button>
      {names.map((name, index) => {
        const target = `/${names.slice(0, index + 1).join('/')}`
        return (
          <button key={target} type="button" onClick={() => onOpen(target)}>
            <bdi>{name}</bdi>
          </button>
        )
      })}
    </nav>
  )
}

function Text({ text, isCut }: { text: string; isCut: boolean }) {
  if (text === '') return <Empty icon="file" title="This file is empty" />
  if (text.includes('\0')) return <Empty icon="file" title="This file is not text" />
  return (
    <>
      <pre class="text">{text}</pre>
      {isCut && (
        <footer class="more faint">These are its first {bytes(SHOWN_AT_MOST)}. Download it for the rest.</footer>
      )}
    </>
  )
}
