// What the recorder asks the dynamic loader. None of it is on the path of a repeated call.
#pragma once

#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <link.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

// The program or one of its libraries.
struct Module {
    char path[PATH_MAX];
    uintptr_t base;

    void set(const dl_phdr_info &info) {
        base = info.dlpi_addr;
        if (!realpath(*info.dlpi_name ? info.dlpi_name : "/proc/self/exe", path)) {
            path[0] = 0, strncat(path, info.dlpi_name, sizeof path - 1);
        }
    }
};

// Calls `visit` on each module, until it returns true. It runs under the loader's lock.
template <typename Visit>
static bool any_module(Visit visit) {
    return dl_iterate_phdr([](dl_phdr_info *info, size_t, void *it) { return int((*(Visit *)it)(*info)); }, &visit);
}

static bool holds(const dl_phdr_info &info, uintptr_t address) {
    for (auto *segment = info.dlpi_phdr; segment < info.dlpi_phdr + info.dlpi_phnum; ++segment) {
        if (segment->p_type == PT_LOAD && address - info.dlpi_addr - segment->p_vaddr < segment->p_memsz) return true;
    }
    return false;
}

static bool is_recorder(const dl_phdr_info &info) { return holds(info, uintptr_t(&holds)); }

static void module_at(uintptr_t address, Module &module) {
    module.path[0] = module.base = 0;
    any_module([&](const dl_phdr_info &info) { return holds(info, address) && (module.set(info), true); });
}

// The definition that the recorder's own hides. Python loads libraries outside the global scope, so each is asked.
// One that answers stays open, since the address is kept.
static void *find_symbol(const char *name) {
    void *found = dlsym(RTLD_NEXT, name);
    char path[PATH_MAX];
    for (int next = 0; !found; ++next) {
        int skip = next;
        const auto take = [&](const dl_phdr_info &info) {
            if (!*info.dlpi_name || is_recorder(info) || skip--) return false;
            path[0] = 0, strncat(path, info.dlpi_name, sizeof path - 1);
            return true;
        };
        if (!any_module(take)) break;
        void *library = dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
        if (library && !(found = dlsym(library, name))) dlclose(library);
    }
    dlerror();
    return found;
}

// Whether a module defines or uses any of upstream's operators.
static bool mentions_upstream(const dl_phdr_info &info) {
    uintptr_t names = 0, size = 0;
    for (auto *segment = info.dlpi_phdr; segment < info.dlpi_phdr + info.dlpi_phnum; ++segment) {
        if (segment->p_type != PT_DYNAMIC) continue;
        for (auto *entry = (ElfW(Dyn) *)(info.dlpi_addr + segment->p_vaddr); entry->d_tag; ++entry) {
            if (entry->d_tag == DT_STRTAB) names = entry->d_un.d_ptr;
            if (entry->d_tag == DT_STRSZ) size = entry->d_un.d_val;
        }
    }
    if (!holds(info, names)) names += info.dlpi_addr;  // not every loader relocates it
    const auto has = [&](const char *word) { return memmem((void *)names, size, word, strlen(word)) != nullptr; };
    return holds(info, names) && (has("10infinicore2op") || has("6infini3ops") || has("infiniop"));
}

// Whether the symbol table puts an address in a function whose name begins with `prefix`.
static bool is_in_function(const Module &module, uintptr_t address, const char *prefix) {
    struct stat file;
    const int descriptor = open(module.path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0) return false;
    const size_t size = fstat(descriptor, &file) ? 0 : file.st_size;
    const char *data = (char *)mmap(nullptr, size, PROT_READ, MAP_PRIVATE, descriptor, 0);
    close(descriptor);
    if (data == MAP_FAILED) return false;
    const auto *header = (const ElfW(Ehdr) *)data;
    const auto *sections = (const ElfW(Shdr) *)(data + header->e_shoff);
    const bool is_whole = !memcmp(data, ELFMAG, SELFMAG) && header->e_shoff + header->e_shnum * sizeof *sections <= size;
    bool found = false;
    for (auto *table = sections; is_whole && table < sections + header->e_shnum; ++table) {
        if (table->sh_type != SHT_SYMTAB && table->sh_type != SHT_DYNSYM) continue;
        const auto *symbols = (const ElfW(Sym) *)(data + table->sh_offset);
        for (auto *symbol = symbols; symbol < symbols + table->sh_size / sizeof *symbols; ++symbol) {
            if (address - module.base - symbol->st_value >= symbol->st_size) continue;
            found |= !strncmp(data + sections[table->sh_link].sh_offset + symbol->st_name, prefix, strlen(prefix));
        }
    }
    munmap((void *)data, size);
    return found;
}
