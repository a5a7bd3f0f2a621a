import { runJavaScriptCells } from '../guest/interpreter/javascript-cells.ts'
import { serveInterpreter } from '../guest/interpreter/server.ts'

// The server starts this same program as the kernel of each JavaScript context.
void (process.argv[2] === 'javascript' ? runJavaScriptCells() : serveInterpreter())
