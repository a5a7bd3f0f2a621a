import { guestCommand } from '../../wire/guest-layout.ts'
import { type Cell, type Emit, type Kernel, KernelProcess, OUTPUT_TOO_LARGE, type Surroundings } from './kernel.ts'
import { pipedCells } from './piped-cells.ts'

export interface JavaScriptCell extends Cell {
  number: number
  loader: 'js' | 'ts'
}

/** A Bun that runs `javascript-cells.ts`. */
export const javaScriptKernel =
  (loader: JavaScriptCell['loader']) =>
  (surroundings: Surroundings): Kernel => {
    const process = new KernelProcess([...guestCommand('interpreter'), 'javascript'], surroundings)
    const send = pipedCells(process)

    async function run(cell: Cell, emit: Emit): Promise<void> {
      const outcome = await send((number) => JSON.stringify({ ...cell, number, loader } satisfies JavaScriptCell), emit)
      if (outcome !== '') emit(outcome === undefined ? OUTPUT_TOO_LARGE : JSON.parse(outcome))
    }

    return { process, ready: run({ code: '', env: {} }, () => {}).then(() => run) }
  }
