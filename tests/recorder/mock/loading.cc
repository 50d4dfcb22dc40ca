// Loads the scenes privately, as Python would, and plays them while the dynamic loader or their file is disturbed.
#include <dlfcn.h>
#include <link.h>
#include <semaphore.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <string>
#include <thread>

static void (*play)(const char *);
static sem_t held, forked;
static bool unwinds_under_the_lock;

static void under_loaders_lock(void (*act)()) {
    dl_iterate_phdr([](dl_phdr_info *, size_t, void *act) { return ((void (*)())act)(), 1; }, (void *)act);
}

// A simulator of the unwinder before glibc 2.35, which took the loader's lock.
extern "C" int _Unwind_Backtrace(void *step, void *data) {
    if (unwinds_under_the_lock) under_loaders_lock([] { sem_post(&held), usleep(200'000); });
    return ((int (*)(void *, void *))dlsym(RTLD_NEXT, "_Unwind_Backtrace"))(step, data);
}

static int fork_once_held(void (*thread)(), void (*child)()) {
    sem_init(&held, 0, 0), sem_init(&forked, 0, 0);
    alarm(60);
    std::thread holder(thread);
    sem_wait(&held);
    if (fork() == 0) alarm(10), child(), exit(0);
    sem_post(&forked), holder.join();
    int status;
    wait(&status);
    return status != 0;
}

int main(int, char **words) {
    play = (void (*)(const char *))dlsym(dlopen(words[1], RTLD_NOW | RTLD_LOCAL), "play");
    const std::string scene = words[2];
    if (scene == "program_holds") {
        return fork_once_held([] { under_loaders_lock([] { sem_post(&held), sem_wait(&forked); }); },
                              [] { play("decode"), play("small_pages"); });
    }
    if (scene == "recorder_holds") {
        unwinds_under_the_lock = true;
        return fork_once_held([] { play("short_forms"); }, [] { under_loaders_lock([] {}); });
    }
    if (scene == "replaced" && (rename(words[3], words[1]) || unlink(words[4]))) return 2;
    play("decode");
}
