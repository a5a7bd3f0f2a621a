interface Props<Name> {
  label: string
  counts: Map<Name, number>
  chosen: Name
  onChoose(name: NoInfer<Name>): void
}

/** A choice of one among a few filters, each with how much it lets through. */
export function Segments<Name extends string>({ label, counts, chosen, onChoose }: Props<Name>) {
  return (
    <fieldset class="segments" aria-label={label}>
      {[...counts].map(([name, count]) => (
        <button key={name} type="button" aria-pressed={name === chosen} onClick={() => onChoose(name)}>
          {name} <span class="faint">{count.toLocaleString()}</span>
        </button>
      ))}
    </fieldset>
  )
}
