/* Adds "c" to files that hold "a", in several ways. Before each, it prints the file's name and
 * waits for a line, which says that the host has added "b". */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CHECK(condition)                                                     \
    do {                                                                     \
        if (!(condition)) {                                                  \
            fprintf(stderr, "line %d: %s: %m\n", __LINE__, #condition);      \
            exit(1);                                                         \
        }                                                                    \
    } while (0)

/* Leaves the file's name, size and page in the guest's caches. */
static int begin(const char *name, int flags)
{
    char byte;
    int fd = open(name, O_RDWR | O_CREAT | flags, 0666);
    CHECK(write(fd, "a", 1) == 1 && pread(fd, &byte, 1, 0) == 1 && access(name, F_OK) == 0);
    CHECK(puts(name) >= 0 && fflush(stdout) == 0 && getchar() == '\n');
    return fd;
}

static void end(const char *name, int fd)
{
    char text[8] = "";
    CHECK(write(fd, "c", 1) == 1);
    CHECK(read(open(name, O_RDONLY), text, sizeof text - 1) == 3 && !strcmp(text, "abc"));
}

int main(void)
{
    CHECK(close(begin("reopened", 0)) == 0);
    end("reopened", open("reopened", O_WRONLY | O_APPEND));

    end("held", begin("held", O_APPEND));

    int fd = begin("flagged", 0);
    CHECK(fcntl(fd, F_SETFL, O_APPEND) == 0);
    end("flagged", fd);

    fd = begin("sought", 0);
    CHECK(lseek(fd, 0, SEEK_END) == 2);
    end("sought", fd);

    /* The host puts a new file in its place. */
    begin("replaced", 0);
    end("replaced", open("replaced", O_WRONLY | O_APPEND));
    return 0;
}
