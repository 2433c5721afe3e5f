/* Checks that the current folder, which must be empty, behaves as POSIX and Linux promise.
 * Leaves one file, "kept", that reads "kept\n". */
#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/xattr.h>
#include <unistd.h>

#define CHECK(condition)                                                     \
    do {                                                                     \
        if (!(condition)) {                                                  \
            fprintf(stderr, "line %d: %s: %m\n", __LINE__, #condition);      \
            exit(1);                                                         \
        }                                                                    \
    } while (0)

static struct stat status_of(const char *path)
{
    struct stat status;
    /* The guest may answer from its cache unless it is told not to. */
    struct statx ignored;
    CHECK(statx(AT_FDCWD, path, AT_SYMLINK_NOFOLLOW | AT_STATX_FORCE_SYNC, STATX_MODE, &ignored) == 0);
    CHECK(lstat(path, &status) == 0);
    return status;
}

static void put(const char *path, int flags, const char *text)
{
    int fd = open(path, O_WRONLY | O_CREAT | flags, 0666);
    CHECK(write(fd, text, strlen(text)) == (ssize_t)strlen(text) && close(fd) == 0);
}

static int holds(const char *path, const char *text)
{
    char buffer[64] = "";
    int fd = open(path, O_RDONLY);
    return read(fd, buffer, sizeof buffer - 1) >= 0 && close(fd) == 0 && !strcmp(buffer, text);
}

static void contents_and_attributes(void)
{
    put("file", O_EXCL, "first");
    CHECK(open("file", O_CREAT | O_EXCL, 0) == -1 && errno == EEXIST);
    put("file", O_TRUNC, "ab");
    put("file", O_APPEND, "cd");
    CHECK(holds("file", "abcd") && status_of("file").st_mode == (S_IFREG | 0666));
    struct timespec times[] = {{.tv_nsec = UTIME_OMIT}, {.tv_sec = 1000, .tv_nsec = 0}};
    CHECK(truncate("file", 3) == 0 && utimensat(AT_FDCWD, "file", times, 0) == 0);
    CHECK(chmod("file", 0751) == 0 && chown("file", 0, 0) == 0);
    struct stat status = status_of("file");
    CHECK(status.st_size == 3 && status.st_mtime == 1000 && status.st_mode == (S_IFREG | 0751));
    CHECK(status.st_uid == 0 && unlink("file") == 0);
    struct statvfs system;
    CHECK(statvfs(".", &system) == 0 && system.f_blocks > 0);
}

static void names(void)
{
    CHECK(mkdir("a", 0777) == 0 && mkdir("a/b", 0777) == 0 && mkfifo("a/fifo", 0600) == 0);
    put("a/b/one", 0, "1");
    put("a/b/two", 0, "2");
    CHECK(rename("a", "c") == 0 && holds("c/b/one", "1") && S_ISFIFO(status_of("c/fifo").st_mode));
    CHECK(renameat2(AT_FDCWD, "c/b/one", AT_FDCWD, "c/b/two", RENAME_EXCHANGE) == 0);
    CHECK(holds("c/b/one", "2") && holds("c/b/two", "1"));
    CHECK(symlink("c/b/one", "soft") == 0 && holds("soft", "2") && unlink("soft") == 0);
    CHECK(link("c/b/one", "hard") == 0 && status_of("c/b/one").st_nlink == 2);
    CHECK(unlink("hard") == 0 && holds("c/b/one", "2"));
    CHECK(rename("c/b/two", "c/b/one") == 0 && holds("c/b/one", "1"));
    CHECK(rmdir("c/b") == -1 && errno == ENOTEMPTY);
    CHECK(unlink("c/b/one") == 0 && rmdir("c/b") == 0 && unlink("c/fifo") == 0 && rmdir("c") == 0);
}

/* Larger than one request, and used after its name is gone. */
static void large_unlinked_mapping(void)
{
    enum { SIZE = 3 << 20 };
    static char written[SIZE], seen[SIZE];
    for (int i = 0; i < SIZE; i += 509)
        written[i] = (char)i;
    int fd = open("large", O_RDWR | O_CREAT, 0600);
    CHECK(unlink("large") == 0 && write(fd, written, SIZE) == SIZE && fchmod(fd, 0400) == 0);
    char *mapped = mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    CHECK(mapped != MAP_FAILED);
    mapped[SIZE - 1] = written[SIZE - 1] = 'z';
    CHECK(munmap(mapped, SIZE) == 0 && fsync(fd) == 0);
    CHECK(posix_fadvise(fd, 0, 0, POSIX_FADV_DONTNEED) == 0);
    CHECK(pread(fd, seen, SIZE, 0) == SIZE && !memcmp(seen, written, SIZE) && close(fd) == 0);
}

/* More entries than one reply holds, removed while they are listed. */
static void long_listing(void)
{
    enum { FILES = 100 };
    char name[101];
    for (int i = 0; i < FILES; i++) {
        snprintf(name, sizeof name, "%0100d", i);
        put(name, 0, "");
    }
    DIR *folder = opendir(".");
    int removed = 0;
    for (struct dirent *entry; (entry = readdir(folder));)
        removed += entry->d_name[0] == '0' && unlink(entry->d_name) == 0;
    CHECK(removed == FILES && closedir(folder) == 0);
}

/* The host's file system decides how fine holes are, but not that a megabyte of one is seen. */
static void holes(void)
{
    enum { MIB = 1 << 20 };
    int fd = open("sparse", O_RDWR | O_CREAT, 0600);
    CHECK(pwrite(fd, "x", 1, 4 * MIB) == 1 && ftruncate(fd, 8 * MIB) == 0);
    CHECK(lseek(fd, 0, SEEK_HOLE) == 0 && lseek(fd, 0, SEEK_DATA) == 4 * MIB);
    CHECK(lseek(fd, 4 * MIB, SEEK_HOLE) <= 6 * MIB);
    CHECK(lseek(fd, 7 * MIB, SEEK_DATA) == -1 && errno == ENXIO);
    CHECK(close(fd) == 0 && unlink("sparse") == 0);
}

static void extended_attributes(void)
{
    char text[16];
    put("file", 0, "");
    CHECK(setxattr("file", "user.key", "value", 5, XATTR_CREATE) == 0);
    CHECK(setxattr("file", "user.key", "", 0, XATTR_CREATE) == -1 && errno == EEXIST);
    CHECK(getxattr("file", "user.key", NULL, 0) == 5);
    CHECK(getxattr("file", "user.key", text, 4) == -1 && errno == ERANGE);
    CHECK(getxattr("file", "user.key", text, sizeof text) == 5 && !memcmp(text, "value", 5));
    CHECK(listxattr("file", text, sizeof text) == 9 && !strcmp(text, "user.key"));
    CHECK(setxattr("file", "trusted.key", "", 0, 0) == -1 && errno == EOPNOTSUPP);
    CHECK(removexattr("file", "user.key") == 0);
    CHECK(getxattr("file", "user.key", NULL, 0) == -1 && errno == ENODATA && unlink("file") == 0);
}

static void nameless_file(void)
{
    char path[32];
    struct stat status;
    int fd = open(".", O_TMPFILE | O_WRONLY, 0666);
    CHECK(write(fd, "text", 4) == 4 && fstat(fd, &status) == 0 && status.st_nlink == 0);
    snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    CHECK(mkdir("a", 0777) == 0);
    CHECK(linkat(AT_FDCWD, path, AT_FDCWD, "a/named", AT_SYMLINK_FOLLOW) == 0 && close(fd) == 0);
    CHECK(holds("a/named", "text") && status_of("a/named").st_mode == (S_IFREG | 0666));
    CHECK(unlink("a/named") == 0 && rmdir("a") == 0);
}

int main(void)
{
    umask(0);
    contents_and_attributes();
    names();
    large_unlinked_mapping();
    long_listing();
    holes();
    extended_attributes();
    nameless_file();
    put("kept", 0, "kept\n");
    return 0;
}
