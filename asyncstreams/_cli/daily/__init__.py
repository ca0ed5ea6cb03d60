"""The commands for everyday jobs on a cluster. None of them joins the app's group."""
