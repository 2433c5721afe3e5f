/* Encrypts a buffer with AES-256-GCM, and prints the tag and the SHA-256 of the result. Before
 * that it prints the extensions that OpenSSL has found. */
#include <openssl/crypto.h>
#include <openssl/evp.h>
#include <stdio.h>

static void print(const unsigned char *bytes, int length)
{
    for (int i = 0; i < length; i++)
        printf("%02x", bytes[i]);
    printf("\n");
}

int main(void)
{
    static unsigned char plain[100003], secret[sizeof plain];
    unsigned char tag[16], digest[32];
    for (unsigned i = 0; i < sizeof plain; i++)
        plain[i] = i * i >> 5;
    int length;
    EVP_CIPHER_CTX *context = EVP_CIPHER_CTX_new();
    int ok = EVP_EncryptInit(context, EVP_aes_256_gcm(), plain + 1000, plain + 2000) &&
             EVP_EncryptUpdate(context, secret, &length, plain, sizeof plain) &&
             EVP_EncryptFinal(context, tag, &length) &&
             EVP_CIPHER_CTX_ctrl(context, EVP_CTRL_GCM_GET_TAG, sizeof tag, tag) &&
             EVP_Digest(secret, sizeof secret, digest, NULL, EVP_sha256(), NULL);
    if (!ok)
        return 1;
    printf("%s\n", OpenSSL_version(OPENSSL_CPU_INFO));
    print(tag, sizeof tag);
    print(digest, sizeof digest);
    return 0;
}
