"""A server for the port tests to run in a sandbox. It is written on bare sockets, so it can also misbehave."""
import base64, collections, hashlib, itertools, json, os, socket, ssl, struct, threading

numbers = itertools.count(1)
gates = collections.defaultdict(threading.Event)
notes = {}
PAGE = b"""<!doctype html><title>Served from a sandbox</title><script>
const socket = new WebSocket(`ws://${location.host}/socket`)
const log = []
socket.onopen = () => log.push('open')
socket.onclose = () => log.push('closed')
socket.onmessage = ({ data }) => log.push(data)
</script>"""


def reset(peer):
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack('ii', 1, 0))


def answer(peer, body, kind=b'text/plain'):
    peer.sendall(b'HTTP/1.1 200 OK\r\nContent-Type: %s\r\nContent-Length: %d\r\n\r\n%s' % (kind, len(body), body))


def stream(peer, pieces, kind=b'text/event-stream'):
    peer.sendall(b'HTTP/1.1 200 OK\r\nContent-Type: %s\r\nTransfer-Encoding: chunked\r\n\r\n' % kind)
    for piece in pieces:
        peer.sendall(b'%x\r\n%s\r\n' % (len(piece), piece))
    peer.sendall(b'0\r\n\r\n')


def exactly(source, left):
    while left:
        piece = source.read1(min(left, 1 << 18))
        if not piece:
            raise EOFError
        left -= len(piece)
        yield piece


def body_of(source, headers):
    if 'transfer-encoding' not in headers:
        yield from exactly(source, int(headers.get('content-length', 0)))
        return
    while size := int(source.readline(), 16):
        yield from exactly(source, size)
        source.readline()
    source.readline()


def digest(pieces):
    total = hashlib.sha256()
    for piece in pieces:
        total.update(piece)
    return total.hexdigest()


def ticks(gate):
    for number in itertools.count():
        yield b'data: %d\n\n' % number
        if gates[gate].wait(0.02):
            return


def echo_websocket(peer, source, key):
    proof = base64.b64encode(hashlib.sha1(key.encode() + b'258EAFA5-E914-47DA-95CA-C5AB0DC85B11').digest())
    peer.sendall(b'HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n'
                 b'Sec-WebSocket-Accept: %s\r\n\r\n' % proof)
    while True:
        first, second = source.read(2)
        extended = source.read({126: 2, 127: 8}.get(second & 127, 0))
        size = int.from_bytes(extended, 'big') if extended else second & 127
        mask = (source.read(4) * (size // 4 + 1))[:size]
        plain = int.from_bytes(source.read(size), 'big') ^ int.from_bytes(mask, 'big')
        peer.sendall(bytes([first, second & 127]) + extended + plain.to_bytes(size, 'big'))
        if first & 15 == 8:
            return


def play(peer, source, steps):
    """Does as the request's X-Script header says. Returns whether the connection stays open."""
    for step, value in steps:
        if step == 'send':
            peer.sendall(value.encode('latin1'))
        elif step == 'fill':
            peer.sendall(b'x' * value)
        elif step == 'wait':
            gates[value].wait()
        elif step == 'note':
            notes[value] = 'reached'
        elif step == 'drain':
            notes[value] = 'open'
            try:
                notes[value] = 'ended after ' + source.read().decode('latin1')
            except OSError:
                notes[value] = 'reset'
        elif step == 'echo':
            while piece := source.read1(1 << 18):
                peer.sendall(piece)
        elif step == 'shutdown':
            peer.shutdown(socket.SHUT_WR)
        elif step == 'reset':
            reset(peer)
        if step in ('close', 'reset', 'echo'):
            source.close()
            peer.close()
    return not source.closed


def serve_request(peer, source, connection):
    head = b''
    while (line := source.readline()) != b'\r\n':
        if not line:
            return False
        head += line
    first, *lines = head.decode('latin1').split('\r\n')[:-1]
    headers = {name.lower(): value.strip() for name, value in (line.split(':', 1) for line in lines)}
    route, _, name = first.split(' ')[1][1:].partition('/')
    body = body_of(source, headers)
    if 'x-script' in headers:
        return play(peer, source, json.loads(headers['x-script']))
    if route == 'socket':
        return echo_websocket(peer, source, headers['sec-websocket-key'])
    if route == 'mirror':
        stream(peer, body)
    elif route == 'ticks':
        stream(peer, ticks(name))
    elif route == 'bytes':
        # Bytes that compress keep the sandbox's snapshots small.
        blocks = ((b'%d,' % index * (1 << 19))[:1 << 20] for index in range(int(name)))
        stream(peer, blocks, b'application/octet-stream')
    elif route == 'files?path=':
        with open('/' + name, 'rb') as file:
            answer(peer, file.read())
    elif route == 'page':
        answer(peer, PAGE, b'text/html')
    elif route == 'release':
        gates[name].set()
        answer(peer, b'')
    elif route == 'note':
        answer(peer, notes.get(name, '').encode())
    else:
        notes[name] = 'reading'
        try:
            seen = {'line': first, 'headers': lines, 'sha256': digest(body), 'connection': connection}
        except Exception:
            notes[name] = 'cut short'
            raise
        notes[name] = 'whole'
        seen.update(sandbox=os.environ['E2B_SANDBOX_ID'], address=peer.getsockname()[:2])
        answer(peer, json.dumps(seen).encode(), b'application/json')
    return True


def serve(peer, context):
    try:
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        peer = context.wrap_socket(peer, server_side=True) if context else peer
        with peer.makefile('rb') as source:
            connection = next(numbers)
            while serve_request(peer, source, connection):
                pass
    except (OSError, EOFError, ValueError):
        pass
    peer.close()


def listen(host, port, context=None):
    family = socket.AF_INET6 if ':' in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family, backlog=1024)

    def accept():
        while True:
            threading.Thread(target=serve, args=(listener.accept()[0], context)).start()

    threading.Thread(target=accept).start()


for address in ('127.0.0.1', 8000), ('::1', 8001), ('0.0.0.0', 8002):
    listen(*address)
if os.path.exists('tls.pem'):
    secure = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    secure.load_cert_chain('tls.pem')
    listen('127.0.0.1', 8443, secure)
print('listening', flush=True)
threading.Event().wait()
