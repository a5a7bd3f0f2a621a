import '@xterm/xterm/css/xterm.css'
import './styles/base.css'
import './styles/controls.css'
import './styles/frame.css'
import './styles/overview.css'
import './styles/sandbox.css'
import './styles/timeline.css'
import { render } from 'preact'
import { App } from './app.tsx'

render(<App />, document.body)
