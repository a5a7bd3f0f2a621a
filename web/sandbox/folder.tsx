import { useMemo } from 'preact/hooks'
import type { FileEntry } from '../../src/client/sandbox.ts'
import { bytes, dateAndTime } from '../format.ts'
import { Button } from '../ui/button.tsx'
import { Icon } from '../ui/icon.tsx'
import { Empty } from '../ui/notice.tsx'
import { usePaged } from '../ui/paged.tsx'

export const isFolder = ({ type }: FileEntry) => type === 'FILE_TYPE_DIRECTORY'

const { compare } = new Intl.Collator(undefined, { numeric: true })
const foldersFirst = (a: FileEntry, b: FileEntry) =>
  Number(isFolder(b)) - Number(isFolder(a)) || compare(a.name, b.name)

interface Props {
  entries: FileEntry[]
  /** The path of the file that is being downloaded. */
  saving: string | undefined
  onOpen(path: string): void
  onDownload(entry: FileEntry): void
}

export function Folder({ entries, saving, onOpen, onDownload }: Props) {
  const [rows, more] = usePaged(useMemo(() => entries.toSorted(foldersFirst), [entries]))
  if (rows.length === 0) return <Empty icon="folder" title="This folder is empty" />
  return (
    <>
      <table>
        <thead>
          <tr>
            <th>Name</th>
            <th class="short number">Size</th>
            <th class="wide short">Owner</th>
            <th class="wide date">Modified</th>
            <th class="tiny" aria-label="Download" />
          </tr>
        </thead>
        <tbody>
          {rows.map((entry) => (
            <tr key={entry.path}>
              <td>
                <button
                  type="button"
                  class={`entry ${isFolder(entry) ? 'folder' : ''}`}
                  onClick={() => onOpen(entry.path)}
                >
                  <Icon name={isFolder(entry) ? 'folder' : 'file'} />
                  <bdi>{entry.name}</bdi>
                </button>
                {entry.isSymlink && (
                  <span class="faint aside">
                    → <bdi>{entry.symlinkTarget}</bdi>
                  </span>
                )}
              </td>
              <td class="number faint">{!isFolder(entry) && bytes(Number(entry.size))}</td>
              <td class="wide faint" title={entry.permissions}>
                {entry.owner}
              </td>
              <td class="wide faint">{dateAndTime(entry.modifiedTime)}</td>
              <td class="tiny">
                {entry.type === 'FILE_TYPE_FILE' && (
                  <Button
                    look="quiet"
                    icon="download"
                    label={`Download ${entry.name}`}
                    isBusy={saving === entry.path}
                    onClick={() => onDownload(entry)}
                  />
                )}
              </td>
            </tr>
          ))}
        </tbody>
      </table>
      {more}
    </>
  )
}
