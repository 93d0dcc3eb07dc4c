"""Running a command with an observer in each of its Python processes.

``launcher.launch`` puts a copy of ``startup.py`` on the command's ``PYTHONPATH``, under the name
``sitecustomize``. In a process that imports PyTorch, that starts ``child``, which makes the
observer. The two sides talk through the files that ``folder.py`` describes.
"""
