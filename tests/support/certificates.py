from tectum.runtime.tls import INTERNAL_NAME


def write_set(authority, folder, name):
    """As a Kubernetes Secret of type TLS is mounted."""
    folder.mkdir()
    certificate = authority.issue_cert(name)
    certificate.private_key_pem.write_to_path(folder / "tls.key")
    certificate.cert_chain_pems[0].write_to_path(folder / "tls.crt")
    authority.cert_pem.write_to_path(folder / "ca.crt")
    return folder


def write_internal_set(authority, folder):
    return write_set(authority, folder, INTERNAL_NAME)
