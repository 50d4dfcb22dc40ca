"""The folder that `children` puts on `PYTHONPATH`. Any other module here would hide one of the user's."""
