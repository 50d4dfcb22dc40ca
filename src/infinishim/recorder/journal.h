// One process's file of counts, which raw.py reads.
//
// An entry is a count, a length, and that many bytes of fields that each end in a zero byte. Counts are stepped
// through a shared mapping, so a call makes no system call, and a killed process loses none.
#pragma once

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

struct Entry {
    uint64_t count = 0, length = 0;
    char text[3 * PATH_MAX];

    explicit Entry(const char *kind) { add("%s", kind).end(); }

    __attribute__((format(printf, 2, 3))) Entry &add(const char *format, ...) {
        va_list values;
        va_start(values, format);
        vsnprintf(text + length, sizeof text - 64 - length, format, values);
        va_end(values);
        length += strlen(text + length);
        return *this;
    }

    Entry &end() { return text[length++] = 0, *this; }
};

// Zeroed, it has no file yet. It keeps no descriptor, which the program might close and reuse.
struct Journal {
    static constexpr size_t kLargest = size_t(1) << 27;
    char path[PATH_MAX], *mapping;
    size_t size;
    bool has_failed;

    // Returns the entry's count, or null if it could not be written.
    uint64_t *append(const char *prefix, Entry &entry) {
        if (has_failed) return nullptr;
        uint64_t *count = mapping || create(prefix) ? write(entry) : nullptr;
        if ((has_failed = !count)) {
            dprintf(2, "infinishim: cannot write %s (%m); new C++ call sites go unrecorded\n", path);
        }
        return count;
    }

private:
    bool create(const char *prefix) {
        timespec now;
        clock_gettime(CLOCK_REALTIME, &now);
        snprintf(path, sizeof path, "%s-%d-%08lx.calls", prefix, getpid(), now.tv_nsec);
        const int file = open(path, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
        if (file < 0) return false;
        void *mapped = mmap(nullptr, kLargest, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
        close(file);
        if (mapped == MAP_FAILED) return false;
        mapping = static_cast<char *>(mapped);
        char *folder = getcwd(nullptr, 0);
        Entry header("infinishim-calls");
        header.add("1").end().add("%d", getpid()).end().add("%s", folder ? folder : "").end();
        free(folder);
        return write(header);
    }

    uint64_t *write(Entry &entry) {
        const size_t padding = -entry.length % 8, bytes = 16 + entry.length + padding;
        memset(entry.text + entry.length, 0, padding);
        const int file = size + bytes > kLargest ? (errno = EFBIG, -1) : open(path, O_WRONLY | O_CLOEXEC);
        if (file < 0) return nullptr;
        errno = ENOSPC;  // what a short write means
        const bool is_written = pwrite(file, &entry, bytes, size) == ssize_t(bytes);
        close(file);
        return is_written ? reinterpret_cast<uint64_t *>(mapping + (size += bytes) - bytes) : nullptr;
    }
};
