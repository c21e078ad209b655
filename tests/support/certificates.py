"""Authorities, and folders of certificates as Kubernetes mounts them."""

import ssl

import trustme


def files_of(authority, trusted=None, **options):
    issued = authority.issue_cert("127.0.0.1", **options)
    return {
        "tls.crt": b"".join(each.bytes() for each in issued.cert_chain_pems),
        "tls.key": issued.private_key_pem.bytes(),
        "ca.crt": b"".join(each.cert_pem.bytes() for each in trusted or [authority]),
    }


def issue(folder, authority=None, trusted=None, **options):
    folder.mkdir(exist_ok=True)
    for name, data in files_of(authority or trustme.CA(), trusted, **options).items():
        (folder / "new").write_bytes(data)
        (folder / "new").replace(folder / name)
    return folder


def trusting(authority):
    return ssl.create_default_context(cadata=authority.cert_pem.bytes().decode())
