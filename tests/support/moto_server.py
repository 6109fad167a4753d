"""moto's S3 on a loopback port: `python moto_server.py PORT`."""

import io
import logging
import sys
import threading

from moto.server import create_backend_app
from werkzeug.serving import make_server
from werkzeug.wsgi import get_input_stream


def one_at_a_time(app):
    """moto checks If-None-Match and then writes, with no lock, so two racers could both win.

    Reads wait too, because moto can fail on an object that is deleted under it.
    """
    lock = threading.Lock()

    def locked(environ, start_response):
        # A client that is paused in mid-upload must not hold up the others.
        environ["wsgi.input"] = io.BytesIO(get_input_stream(environ).read())
        with lock:
            return list(app(environ, start_response))

    return locked


if __name__ == "__main__":
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    make_server("127.0.0.1", int(sys.argv[1]), one_at_a_time(create_backend_app("s3")), threaded=True).serve_forever()
