import type { ITerminalOptions } from '@xterm/xterm'

/** Dark under either colour scheme, as programs choose their colours for that. */
export const terminalLook: ITerminalOptions = {
  fontFamily: 'ui-monospace, "SF Mono", Menlo, "Cascadia Mono", Consolas, "DejaVu Sans Mono", monospace',
  fontSize: 13,
  lineHeight: 1.25,
  scrollback: 10_000,
  theme: {
    background: '#121419',
    foreground: '#d9dde5',
    cursor: '#d9dde5',
    selectionBackground: '#33456f',
    black: '#2a2e37',
    red: '#f27b7b',
    green: '#6fd3a0',
    yellow: '#e8c476',
    blue: '#82a7ff',
    magenta: '#c9a0f5',
    cyan: '#6fcfdb',
    white: '#d9dde5',
    brightBlack: '#7d8594',
    brightRed: '#ff9b9b',
    brightGreen: '#8ee6b8',
    brightYellow: '#f5d894',
    brightBlue: '#a3bfff',
    brightMagenta: '#dcbcff',
    brightCyan: '#93e2ec',
    brightWhite: '#ffffff',
  },
}
