// Encrypts as many blocks of 16 KiB as its argument says with OpenSSL's AES-128-GCM, and prints
// the tag.

#include <openssl/evp.h>
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv)
{
    static const unsigned char key[16] = "an example key.", nonce[12] = "and a nonce";
    static unsigned char block[16 << 10];
    unsigned char tag[16];
    int length;
    EVP_CIPHER_CTX *context = EVP_CIPHER_CTX_new();
    int ok = context && EVP_EncryptInit_ex(context, EVP_aes_128_gcm(), NULL, key, nonce);
    for (long blocks = argc > 1 ? atol(argv[1]) : 0; ok && blocks > 0; blocks--)
        ok = EVP_EncryptUpdate(context, block, &length, block, sizeof block);
    if (!ok || !EVP_EncryptFinal_ex(context, block, &length)
        || !EVP_CIPHER_CTX_ctrl(context, EVP_CTRL_GCM_GET_TAG, sizeof tag, tag)) {
        fputs("OpenSSL failed\n", stderr);
        return 1;
    }
    for (size_t i = 0; i < sizeof tag; i++)
        printf("%02x", tag[i]);
    puts("");
}
