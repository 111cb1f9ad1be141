"""Programs that work hard and keep nothing. The argument says which. Some need a package from PyPI."""

import asyncio
import concurrent.futures
import gc
import io
import itertools
import json
import logging
import sys
import time

WARM_UP = 300  # rounds before it is ready; by then every cache is full


def paced(work):
    for number in itertools.count():
        work(number)
        if number == WARM_UP:
            print("ready", flush=True)
        time.sleep(0.01 * (number >= WARM_UP))


def server():
    async def answer(reader, writer):
        request = json.loads(await reader.readline())
        try:
            reply = {"value": 100 // (request["number"] % 5)}
        except ZeroDivisionError as error:
            reply = {"error": repr(error)}
        writer.write(json.dumps(reply).encode())
        writer.close()

    async def ask(number):
        reader, writer = await asyncio.open_connection(*listener.sockets[0].getsockname())
        writer.write(b'{"number": %d}\n' % number)
        await asyncio.wait_for(reader.read(), 1)
        writer.close()

    loop = asyncio.new_event_loop()
    listener = loop.run_until_complete(asyncio.start_server(answer, "127.0.0.1", 0))
    paced(lambda number: loop.run_until_complete(asyncio.wait([loop.create_task(ask(number))])))


def parse(number):
    return json.loads(json.dumps({"id": number, "rows": [{"name": f"row {row}"} for row in range(30)]}))


def pool():
    with concurrent.futures.ThreadPoolExecutor(8) as workers:
        paced(lambda number: list(workers.map(parse, range(number, number + 8))))


def uncollected():
    gc.disable()
    for _ in range(5000):
        cycle = []
        cycle.append(cycle)
    paced(parse)


def cycles():
    """Its garbage lives long enough to reach the oldest generation, which is seldom collected."""
    recent = [None] * 200

    def work(number):
        recent[number % len(recent)] = node = parse(number)
        node["self"] = node

    paced(work)


def django():
    from django import setup, template, test, urls
    from django.conf import settings
    from django.http import HttpResponse

    def page(request, number):
        source = template.Engine().from_string("{% for row in rows %}{{ row.name|upper }}{% endfor %}")
        return HttpResponse(source.render(template.Context(parse(number))))

    global urlpatterns
    settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["*"], SECRET_KEY="test")
    setup()
    urlpatterns = [urls.path("page/<int:number>", page)]
    logging.disable()
    from django.core.handlers.wsgi import WSGIHandler

    application, requests = WSGIHandler(), test.RequestFactory()
    paced(lambda number: application(requests.get(f"/page/{number}").environ, lambda *_: None).close())


def pandas():
    import numpy
    import pandas

    def work(number):
        table = pandas.DataFrame({"key": numpy.arange(200) % 7, "value": numpy.random.rand(200) + number})
        # It is not read back, since read_csv of pandas 2.3 really loses one `bytes` at each call.
        table.groupby("key").agg(["mean", "max"]).to_csv(io.StringIO())

    paced(work)


globals()[sys.argv[1]]()
