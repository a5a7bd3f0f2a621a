/** Strokes on a grid of 16. */
const paths = {
  plus: 'M8 3v10M3 8h10',
  pause: 'M5.5 3.5v9M10.5 3.5v9',
  play: 'M4.5 3v10l8.5-5z',
  fork: 'M4 2.5v2A2.5 2.5 0 0 0 6.5 7h3A2.5 2.5 0 0 0 12 4.5v-2M8 7v6.5',
  move: 'M2.5 5h10M10 2.5 12.5 5 10 7.5M13.5 11h-10M6 8.5 3.5 11 6 13.5',
  remove: 'M2.5 4.5h11M6 4.5v-2h4v2M4 4.5l.6 9h6.8l.6-9',
  recover: 'M2.5 3v3.5H6M2.8 6.4A5.4 5.4 0 1 1 3 10.2',
  refresh: 'M13.5 3v3.5H10M13.2 6.4A5.4 5.4 0 1 0 13 10.2',
  folder: 'M2 3.5h4l1.5 2H14v7H2z',
  file: 'M4 2h5l3.5 3.5V14H4zM9 2v3.5h3.5',
  upload: 'M8 10.5v-8M5 5.5l3-3 3 3M2.5 10.5v3h11v-3',
  download: 'M8 2.5v8M5 7.5l3 3 3-3M2.5 10.5v3h11v-3',
  outside: 'M9.5 2.5h4v4M13.5 2.5 8 8M11.5 9.5v4h-9v-9h4',
  back: 'M10 3.5 5.5 8l4.5 4.5',
  box: 'M8 1.8l5.5 3v6.4l-5.5 3-5.5-3V4.8zM2.5 4.8 8 7.8l5.5-3M8 7.8v6.4',
  plug: 'M6 1.5v3M10 1.5v3M4 4.5h8V7a4 4 0 0 1-8 0zM8 11v3.5',
  chart: 'M1.5 8.5h3l2-5.5 3 10 2-4.5h3',
  lock: 'M3.5 7h9v6.5h-9zM5.5 7V5a2.5 2.5 0 0 1 5 0v2',
}
export type IconName = keyof typeof paths

export const Icon = ({ name }: { name: IconName }) => (
  <svg class="icon" viewBox="0 0 16 16" aria-hidden="true">
    <path d={paths[name]} />
  </svg>
)
