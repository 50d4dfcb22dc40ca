// The program and its libraries. None of this is on the path of a repeated call.
//
// The list comes from the kernel. dl_iterate_phdr would hang in a child that was forked while another thread held its
// lock, which glibc does not reset as it does the lock of dlopen, dlsym and dladdr.
#pragma once

#include <dlfcn.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>

// One executable mapping of a file.
struct Module {
    uintptr_t start, end, offset, inode;
    bool is_stale;  // `path` is gone, or is now another file
    char path[PATH_MAX];

    bool holds(uintptr_t address) const { return address - start < end - start; }
    bool is_recorder() const { return holds(uintptr_t(&parse)); }

    static bool parse(const char *line, Module &to) {
        constexpr char format[] = "%" SCNxPTR "-%" SCNxPTR " %4s %" SCNxPTR " %*s %" SCNuPTR " %4095[^\n]";
        constexpr char deleted[] = " (deleted)";
        char access[5];
        const int fields = sscanf(line, format, &to.start, &to.end, access, &to.offset, &to.inode, to.path);
        if (fields < 6 || access[2] != 'x' || to.path[0] != '/') return false;
        const size_t length = strlen(to.path), kept = length - strlen(deleted);
        if ((to.is_stale = kept < length && !strcmp(to.path + kept, deleted))) to.path[kept] = 0;
        return true;
    }
};

// Calls `visit` on each module, until it returns true.
template <typename Visit>
static bool any_module(Visit visit) {
    FILE *maps = fopen("/proc/thread-self/maps", "re");
    if (!maps) return false;
    char line[PATH_MAX + 128];
    Module module;
    bool found = false;
    while (!found && fgets(line, sizeof line, maps)) found = Module::parse(line, module) && visit(module);
    fclose(maps);
    return found;
}

static Module module_at(uintptr_t address) {
    Module found{};
    any_module([&](const Module &module) { return module.holds(address) && (found = module, true); });
    return found;
}

// The definition that the recorder's own hides. Python loads libraries outside the global scope, so each is asked, by
// the name under which it was loaded. One that answers stays open, since the address is kept.
static void *find_symbol(const char *name) {
    void *found = dlsym(RTLD_NEXT, name);
    if (found) return found;
    const Module recorder = module_at(uintptr_t(&module_at));
    any_module([&](const Module &module) {
        Dl_info loaded;
        if (!dladdr((void *)module.start, &loaded)) return false;
        char path[PATH_MAX];
        snprintf(path, sizeof path, "%s", loaded.dli_fname);
        void *library = dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
        if (!library) return false;
        void *address = dlsym(library, name);
        if (address && !recorder.holds(uintptr_t(address))) return found = address, true;
        return dlclose(library), false;
    });
    dlerror();
    return found;
}
