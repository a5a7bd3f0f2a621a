import { DAY, HOUR, SECOND } from '../../src/common/limits.ts'
import { duration } from '../format.ts'
import { useLoad } from '../requests.ts'
import { go, sandboxLink } from '../route.ts'
import { useSession } from '../session.ts'
import { Dialog } from '../ui/dialog.tsx'

const LIVES = [HOUR, 8 * HOUR, DAY]

export function NewSandbox({ onClose }: { onClose(): void }) {
  const { client } = useSession()
  const { value: templates = [] } = useLoad((signal) => client.e2b('GET /templates', { signal }), [client])

  async function create({ name, template = '', seconds }: Record<string, string | undefined>): Promise<void> {
    const metadata = name ? { name } : undefined
    const body = { templateID: template.trim(), timeout: Number(seconds), autoPause: true, metadata }
    go(sandboxLink((await client.e2b('POST /sandboxes', { body })).sandboxID))
  }

  return (
    <Dialog title="New sandbox" verb="Create" onSubmit={create} onClose={onClose}>
      <label class="field">
        Name
        <input name="name" placeholder="Optional" autocomplete="off" maxLength={100} />
      </label>
      <label class="field">
        Template or snapshot
        <input name="template" defaultValue="base" list="templates" autocomplete="off" required />
      </label>
      <datalist id="templates">
        {templates.map(({ templateID, names }) => (
          <option key={templateID} value={names[0]} />
        ))}
      </datalist>
      <label class="field">
        Pause it after
        <select name="seconds">
          {LIVES.map((ms) => (
            <option key={ms} value={ms / SECOND}>
              {duration(ms)}
            </option>
          ))}
        </select>
      </label>
    </Dialog>
  )
}
