import ssl

import httpx
import pytest
import trustme

from jaxinfer.cli.serve import read_flags
from jaxinfer.server.process import HttpServer, bind
from jaxinfer.server.service import Service
from jaxinfer.server.tls import tls_context

PAGE = "https://app.example"
PREFLIGHT = {
    "access-control-request-method": "POST",
    "access-control-request-headers": "authorization",
}


@pytest.fixture
def start(server, monkeypatch):
    """Starts another HTTP server with these flags, over the shared engine."""
    servers = []

    def start(*flags):
        settings = read_flags(["m", "--port=0", *map(str, flags)])[1]
        servers.append(
            HttpServer(Service(server.llm, settings), bind(settings), tls_context(settings))
        )
        return servers[-1].url

    monkeypatch.setattr(server.llm.loop, "stop", lambda: None)
    yield start
    for http in servers:
        http.drain()
        http.thread.join(30)


def test_only_the_listed_pages_may_call_and_by_default_none(server, start):
    def allowed(url, origin):
        headers = PREFLIGHT | {"origin": origin}
        response = httpx.options(f"{url}/v1/chat/completions", headers=headers)
        return response.headers.get("access-control-allow-origin")

    assert allowed(server.url, PAGE) is None
    url = start("--allowed-origins", f'["{PAGE}"]', "--api-key", "k")
    assert (allowed(url, PAGE), allowed(url, "https://other.example")) == (PAGE, None)
    refused = httpx.get(f"{url}/v1/models", headers={"origin": PAGE})
    assert (refused.status_code, refused.headers["access-control-allow-origin"]) == (401, PAGE)


def test_https_with_certificates_on_both_sides(start, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    certificate = authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    certificate.private_key_pem.write_to_path(tmp_path / "key.pem")
    (tmp_path / "serve.yaml").write_text(
        "{ssl-certfile: cert.pem, ssl-keyfile: key.pem, ssl-ca-certs: ca.pem, ssl-cert-reqs: 2}"
    )
    url = start("--config", tmp_path / "serve.yaml")
    context = ssl.create_default_context(cafile=tmp_path / "ca.pem")
    for refused in (url, url.replace("https", "http")):
        with pytest.raises(httpx.TransportError):
            httpx.get(f"{refused}/v1/models", verify=context)
    authority.issue_cert("client.example").configure_cert(context)
    assert httpx.get(f"{url}/v1/models", verify=context).status_code == 200


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        (["--ssl-keyfile", __file__], "ssl_keyfile needs ssl_certfile"),
        (["--ssl-certfile", "none.pem"], "ssl_certfile: there is no file"),
        (["--ssl-certfile", __file__], "must hold a certificate"),
    ],
)
def test_bad_certificates_are_found_before_the_model(jaxinfer, flags, problem):
    status, _, error = jaxinfer("serve", "./none", *flags)
    assert status == 1 and problem in error
