// Maps the file named on the command line as shared, prints it, and changes its first byte to X.

#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

int main(int argc, char **argv)
{
    int fd = argc == 2 ? open(argv[1], O_RDWR) : -1;
    off_t size = lseek(fd, 0, SEEK_END);
    char *bytes = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (bytes == MAP_FAILED)
        return perror("mmap"), 1;
    fwrite(bytes, 1, size, stdout);
    bytes[0] = 'X';
}
