// What a module's ELF file says. A file that cannot be read says nothing.
#pragma once

#include <fcntl.h>
#include <link.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "modules.h"

class Image {
public:
    explicit Image(const Module &module) : module_{module} {
        if (stat(module.path, &file_) || !S_ISREG(file_.st_mode) || size() < sizeof *header_) return;
        const int descriptor = open(module.path, O_RDONLY | O_CLOEXEC);
        if (descriptor < 0) return;
        data_ = static_cast<char *>(mmap(nullptr, size(), PROT_READ, MAP_PRIVATE, descriptor, 0));
        close(descriptor);
        if (data_ != MAP_FAILED && !memcmp(data_, ELFMAG, SELFMAG) && data_[EI_CLASS] == ELFCLASS64) {
            header_ = at<Elf64_Ehdr>(0, 1);
        }
    }

    __attribute__((always_inline)) ~Image() {
        if (data_ != MAP_FAILED) munmap(data_, size());
    }

    // Zero if this is not the file that was loaded, so that no source line is taken from it.
    timespec modified() const { return module_.is_stale ? timespec{} : file_.st_mtim; }

    // An address of the process, as the file's symbols and debug information count it.
    uintptr_t linked(uintptr_t address) const {
        const uintptr_t offset = address - module_.start + module_.offset;
        const auto *segments = header_ ? at<Elf64_Phdr>(header_->e_phoff, header_->e_phnum) : nullptr;
        for (auto *each = segments; segments && each < segments + header_->e_phnum; ++each) {
            const uintptr_t within = offset - each->p_offset;
            if (each->p_type == PT_LOAD && within < each->p_filesz) return each->p_vaddr + within;
        }
        return offset;
    }

    // Whether it defines or uses any of upstream's operators.
    bool mentions_upstream() const {
        return any_table([](const Table &table) {
            const auto has = [&](const char *word) { return memmem(table.names, table.bytes, word, strlen(word)); };
            return table.is_dynamic && (has("10infinicore2op") || has("6infini3ops") || has("infiniop"));
        });
    }

    // Whether an address of the process is in a function whose name begins with `prefix`.
    bool is_in_function(uintptr_t address, const char *prefix) const {
        const uintptr_t place = linked(address);
        return !module_.is_stale && any_table([&](const Table &table) {
            for (auto *symbol = table.symbols; symbol < table.symbols + table.count; ++symbol) {
                if (place - symbol->st_value >= symbol->st_size || symbol->st_name >= table.bytes) continue;
                if (!strncmp(table.names + symbol->st_name, prefix, strlen(prefix))) return true;
            }
            return false;
        });
    }

private:
    struct Table {
        bool is_dynamic;
        const Elf64_Sym *symbols;
        size_t count;
        const char *names;
        size_t bytes;
    };

    size_t size() const { return file_.st_size; }

    // Null if the file ends before the items do.
    template <typename T>
    const T *at(size_t offset, size_t count) const {
        const bool fits = offset <= size() && count <= (size() - offset) / sizeof(T);
        return fits ? reinterpret_cast<const T *>(data_ + offset) : nullptr;
    }

    template <typename Visit>
    bool any_table(Visit visit) const {
        const auto *sections = header_ ? at<Elf64_Shdr>(header_->e_shoff, header_->e_shnum) : nullptr;
        for (auto *each = sections; sections && each < sections + header_->e_shnum; ++each) {
            const bool is_dynamic = each->sh_type == SHT_DYNSYM;
            if ((!is_dynamic && each->sh_type != SHT_SYMTAB) || each->sh_link >= header_->e_shnum) continue;
            const Elf64_Shdr &names = sections[each->sh_link];
            const size_t count = each->sh_size / sizeof(Elf64_Sym);
            const Table table{is_dynamic, at<Elf64_Sym>(each->sh_offset, count), count,
                              at<char>(names.sh_offset, names.sh_size), names.sh_size};
            if (table.symbols && table.names && visit(table)) return true;
        }
        return false;
    }

    const Module &module_;
    struct stat file_ {};
    char *data_ = static_cast<char *>(MAP_FAILED);
    const Elf64_Ehdr *header_ = nullptr;
};
